"""Snapshots and chunks with variable fields. What is accepted must be readable, and save again.

The first byte picks the parser, the buffer and whether it compresses. Snapshots get true checksums.
"""

import contextlib
import io
import json
import re
import struct
import zlib

import numpy as np

import rbcore
from rbcore import _snapshot
from rbcore._rows.chunks import ChunkBuilder

FIELDS = {"tokens": ("int32", (None,)), "nodes": ("bfloat16", (None, 3)), "text": str, "g": "int8"}
STEP = {"obs": ("uint8", (40,)), "reward": ("float32", (2,))}
IS_CHUNK, IS_STEPS, IS_COMPRESSED = 1, 2, 4
LARGEST = 1000  # rows, or elements of a row: more would only test the allocator


def new_buffer(flags):
    options = {"seed": 0, "capacity_bytes": 700}
    compress = ["tokens", "text"] if flags & IS_COMPRESSED else []
    if not flags & IS_STEPS:
        return rbcore.ReplayBuffer(6, schema=FIELDS, compress=compress, **options)
    options |= {"n_step": 2, "frame_stack": 2, "compress": compress and [*compress, "obs"]}
    return rbcore.TransitionBuffer(6, schema=FIELDS | STEP | {"action": "int8"}, **options)


def row(n, flags):
    values = {
        "tokens": [n] * 3 * n,
        "nodes": [[1, 2, 3]] * (n % 3),
        "text": "é" * 4 * n,
        "g": n % 2,
    }
    if not flags & IS_STEPS:
        return values, None, None
    values |= {"obs": [n // 2] * 40, "next_obs": [n // 2 + 1] * 40, "action": n, "reward": [n, 1]}
    return values | {"terminated": n == 4, "truncated": False}, None, n % 2


def chunk_of(buffer, flags, count):
    builder = ChunkBuilder(buffer._core.description())
    for n in range(count):
        builder.add(*row(n, flags))
    return builder.take()


def dump(buffer):
    _snapshot.write(buffer, file := io.BytesIO())
    return file.getvalue()


def seeds():
    for flags in range(8):
        buffer = new_buffer(flags)
        if flags & IS_CHUNK:
            yield bytes([flags]) + b"".join(a.tobytes() for a in chunk_of(buffer, flags, 4)[1:])
            continue
        for count in 3, 9:
            buffer._core.insert(
                buffer._core.checker.chunk(chunk_of(buffer, flags, count)), 1, 0, count
            )
            buffer.delete(buffer.ids()[1:2])
            yield bytes([flags]) + dump(buffer)[24:-4]


def check(data):
    if len(data) > 5:
        buffer = (from_chunk if data[0] & IS_CHUNK else from_snapshot)(data[0], data[1:])
        if buffer is not None:
            use(buffer)


def from_chunk(flags, data):
    """The bytes are cut into a real chunk's shapes, and the values get all that are left."""
    buffer = new_buffer(flags)
    fingerprint, *arrays, _ = chunk_of(buffer, flags, 4)
    chunk = [fingerprint]
    for array in arrays:
        part, data = data[: array.nbytes].ljust(array.nbytes, b"\0"), data[array.nbytes :]
        chunk.append(np.frombuffer(part, array.dtype).reshape(array.shape).copy())
    try:
        rows = buffer._core.checker.chunk([*chunk, np.frombuffer(data, np.uint8).copy()])
    except ValueError:
        return None
    for start in 0, 1, 0:
        buffer._core.insert(rows, 1, start, len(rows))
    return buffer


def from_snapshot(_, payload):
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        header = json.loads(payload[4 : 4 + int.from_bytes(payload[:4], "little")])
        sized = json.dumps([header["schema"], header["settings"]])
        if any(int(n) > LARGEST for n in re.findall(r"(?<![.\d])\d+", sized)):
            return None
    preamble = struct.pack("<8sIQ", b"\x89RBCORE\n", 3, len(payload))
    first, last = (struct.pack("<I", zlib.crc32(part)) for part in (preamble, preamble + payload))
    try:
        return _snapshot.read(io.BytesIO(preamble + first + payload + last), alone=True).buffer
    except rbcore.SnapshotError:
        return None


def use(buffer):
    assert sum(len(batch.ids) for batch in buffer.scan(4)) == len(buffer)
    with contextlib.suppress(rbcore.NotEnoughData):
        buffer.sample(3)
        if isinstance(buffer, rbcore.TransitionBuffer):
            buffer.sample_windows(2, length=2, burn_in=1, pad=True)
    again = _snapshot.read(io.BytesIO(dump(buffer)), alone=True).buffer
    assert again.ids().tolist() == buffer.ids().tolist()
