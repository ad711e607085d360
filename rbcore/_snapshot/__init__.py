"""Saving buffers, and loading them again. docs/snapshot-format.md describes the file."""

import os
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from rbcore._buffer import ArrayBuffer
from rbcore._errors import SnapshotError
from rbcore._snapshot import sections
from rbcore._snapshot.atomic import replacing
from rbcore._snapshot.container import Reader, Writer, invalid
from rbcore._snapshot.header import Header, describe


class Snapshot(NamedTuple):
    buffer: ArrayBuffer
    metadata: dict[str, Any]


def save(
    buffer: ArrayBuffer, path: str | os.PathLike[str], *, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write a snapshot. If that fails, or the process dies, `path` keeps what it had."""
    with replacing(path) as file:
        write(buffer, file, metadata=metadata)


def load(path: str | os.PathLike[str]) -> Any:
    """Return the `ReplayBuffer` or `TransitionBuffer` that was saved at `path`.

    It gives the same batches for the same calls as the saved one would have.

    Raises:
        SnapshotError: the file is not a snapshot, is damaged, or comes from a newer release.
        MemoryError: the buffer's capacity cannot be allocated.
        OSError: the file cannot be read.
    """
    return restore(path).buffer


def restore(path: str | os.PathLike[str], *, into: ArrayBuffer | None = None) -> Snapshot:
    """Like `read`, for a file that holds a snapshot and nothing else."""
    with open(os.fsdecode(path), "rb") as file:
        return read(file, into=into, alone=True)


def write(
    buffer: ArrayBuffer, file: BinaryIO, *, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write a snapshot at the file's position. `metadata` is a small dict that JSON can hold.

    Other threads run meanwhile, but their calls on this buffer wait.
    """

    def visit(state: dict[str, Any]) -> None:
        header = Header(describe(buffer, state, metadata or {}) | sections.count(buffer, state))
        text = header.encode()
        writer = Writer(file, len(text) + sections.size(header))
        writer.write(text)
        sections.write(writer, header, state)
        writer.finish()

    buffer._with_state(visit)


def read(file: BinaryIO, *, into: ArrayBuffer | None = None, alone: bool = False) -> Snapshot:
    """Read the snapshot at a seekable file's position, and stop at its end. Raises as `load` does.

    `into` is an empty buffer with the same settings, to fill instead of a new one. It stays empty
    if the snapshot is refused. `alone` refuses anything after the snapshot.
    """
    name = getattr(file, "name", None)
    what = f"the snapshot {name!r}" if isinstance(name, str) else "the snapshot"
    try:
        return _read(file, into, alone)
    except SnapshotError as error:
        raise SnapshotError(f"cannot load {what}: {error}") from None
    except MemoryError as error:
        raise MemoryError(f"cannot load {what}: {error}") from None


def _read(file: BinaryIO, into: ArrayBuffer | None, alone: bool) -> Snapshot:
    if into is not None:
        # A buffer cannot give a schema back, so find any damage before it takes one.
        start = file.tell()
        Reader(file, alone).verify()
        file.seek(start)
    reader = Reader(file, alone)
    header = Header.read(reader)
    if sections.size(header) != reader.left:
        raise invalid(
            f"its header announces {sections.size(header):,} bytes of rows, "
            f"but it holds {reader.left:,}"
        )
    buffer = header.new_buffer() if into is None else header.prepare(into)
    buffer._load(lambda room: sections.read(reader, header, room))
    return Snapshot(buffer, header.metadata)


def overwrite(buffer: ArrayBuffer, file: BinaryIO) -> None:
    """Replace a buffer's contents from a file that holds a snapshot and nothing else.

    If the snapshot has other settings, it is refused, and the buffer keeps its rows.
    """
    start = file.tell()
    Header.read(Reader(file, True)).prepare(buffer)
    file.seek(start)
    buffer.clear()
    read(file, into=buffer, alone=True)
    close_writers(buffer)


def close_writers(buffer: ArrayBuffer) -> int:
    """End the open episodes of all writers but the buffer's own calls, as a restart must.

    Returns the highest writer's number in the buffer, or 0. Number new writers from above it, so
    that their groups do not join the old ones.
    """
    owners = buffer._with_state(sections.owners)
    for owner in owners - {0}:
        buffer._close_owner(owner)
    return max(owners | {0})
