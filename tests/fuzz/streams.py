"""Feeds a reader the way a network might, and compares what it makes of the same bytes."""

import dataclasses
import itertools
import struct

import numpy as np

from aionet._codec.tensors import is_tensor, to_numpy
from aionet._errors import ProtocolError
from aionet._session.inbox import Inbox

MAX_MESSAGE_BYTES = 1 << 20
LARGE = 1 << 30
PLAIN_SCHEDULE = bytes(6)
# A mark in an input stands for a whole block, so that short inputs reach the large-array paths.
BLOCK = (bytes(range(251)) * 131)[:32768]
_MARK = b"\xfe\xb1"
_MAX_BLOCKS = 20
_MAX_SMALL_READS = 200


def as_input(stream, schedule=PLAIN_SCHEDULE):
    return schedule + stream.replace(BLOCK, _MARK)


def read_two_ways(data, reader_type, resume_at):
    """The input's messages, which must not depend on splits, full queues or cuts.

    An input is a schedule (inbox limit, the read to cut after, four read sizes), then a stream.
    `resume_at(reader, stream)` is where a peer would go on after a cut; None means no cuts.
    """
    limit, cut, *sizes = data[: len(PLAIN_SCHEDULE)].ljust(len(PLAIN_SCHEDULE), b"\0")
    stream = data[len(PLAIN_SCHEDULE) :].replace(_MARK, BLOCK, _MAX_BLOCKS)
    sizes = [size if size < 128 else (size - 127) * 521 for size in sizes if size]
    whole = _read(reader_type, stream, LARGE, [], 0, resume_at)
    split = _read(reader_type, stream, limit**3 or LARGE, sizes, cut, resume_at)
    assert fingerprint(split) == fingerprint(whole)
    return whole[0]


def read_valid(reader_type, stream):
    messages, ending = _read(reader_type, stream, LARGE, [], 0, None, LARGE)
    assert ending == "open"
    return messages


def fingerprint(value):
    """Equal for values of the same types and bits, NaN included."""
    if dataclasses.is_dataclass(value):
        content = fingerprint(vars(value))
    elif isinstance(value, dict):
        content = fingerprint(list(value.items()))
    elif isinstance(value, list | tuple):
        content = [fingerprint(item) for item in value]
    elif isinstance(value, np.str_ | np.bytes_):
        content = list(value)
    elif isinstance(value, np.longdouble | np.clongdouble):
        content = repr(value)  # NumPy does not keep their padding
    elif isinstance(value, np.ndarray | np.generic):
        content = value.dtype, value.shape, _elements(np.asarray(value))
    elif is_tensor(value):
        content = fingerprint(to_numpy(value))
    elif isinstance(value, float | complex):
        content = struct.pack("dd", value.real, value.imag)
    else:
        content = value
    return type(value), content


def _elements(array):
    if not array.nbytes:
        return b""
    # As opaque items, since NumPy copies a record field by field and skips its padding.
    return array.view(f"V{array.itemsize}").tobytes()


def _read(reader_type, stream, limit, sizes, cut, resume_at, max_bytes=MAX_MESSAGE_BYTES):
    inbox = Inbox("peer", limit)
    reader = reader_type(inbox, max_bytes)
    sizes = itertools.islice(itertools.cycle(sizes), _MAX_SMALL_READS)
    messages, position, reads = [], 0, 0
    try:
        while position < len(stream):
            space = reader.space()
            count = min(len(space), len(stream) - position, next(sizes, LARGE))
            assert count > 0
            space[:count] = stream[position : position + count]
            reader.advance(count)
            position, reads = position + count, reads + 1
            _parse(reader)
            if count % 2:
                reader.release_buffer()
            if resume_at and reads == cut and not reader.ended:
                reader.restart()
                position = resume_at(reader, stream)
            while reader.wanted:
                messages.append(inbox.pop())
                _parse(reader)
        ending = "ended" if reader.ended else "open"
    except ProtocolError:
        ending = "refused"
    messages += [inbox.pop() for _ in range(inbox.count)]
    assert reader.received == len(messages) + reader.ended
    assert inbox.held_bytes == 0
    return messages, ending


def _parse(reader):
    while reader.parse() is not None:
        pass
