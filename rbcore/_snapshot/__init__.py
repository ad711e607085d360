"""Saving buffers, and loading them again. docs/reference/snapshot-format.md describes the file."""

import errno
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from aionet._internal import replacing
from rbcore._buffer import ArrayBuffer
from rbcore._errors import SchemaError, SnapshotError
from rbcore._snapshot.container import Sections, SnapshotReader
from rbcore._snapshot.container import SnapshotWriter as SnapshotWriter
from rbcore._snapshot.frozen import Frozen as Frozen
from rbcore._snapshot.frozen import freeze as freeze
from rbcore._snapshot.header import read_header


class Snapshot(NamedTuple):
    buffer: ArrayBuffer
    metadata: dict[str, Any]


def save(
    buffer: ArrayBuffer, path: str | os.PathLike[str], *, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write a snapshot. If that fails, or the process dies, `path` keeps what it had."""
    with drafting(path) as file:
        write(buffer, file, metadata=metadata)


def drafting(path: str | os.PathLike[str]) -> AbstractContextManager[BinaryIO]:
    """Give the file that will take the place of a snapshot at a user's `path`."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {str(target)!r}: it is not a regular file. Name one.")
    if not target.parent.exists():
        raise FileNotFoundError(
            errno.ENOENT,
            f"cannot save to {str(target)!r}: there is no folder {str(target.parent)!r}. "
            "Create it first.",
        )
    return replacing(target)


def load(path: str | os.PathLike[str], *, storage_dir: str | os.PathLike[str] | None = None) -> Any:
    """Return the `ReplayBuffer` or `TransitionBuffer` that was saved at `path`.

    It gives the same batches for the same calls as the saved one would have.

    Args:
        path: the snapshot.
        storage_dir: where the new buffer keeps its rows, if not in memory.

    Raises:
        SnapshotError: the file is not a snapshot, is damaged, or comes from a newer release.
        MemoryError: the buffer's capacity cannot be allocated.
        OSError: the file cannot be read, or `storage_dir` cannot be used.
    """
    with open(os.fsdecode(path), "rb") as file:
        return read(file, alone=True, storage_dir=storage_dir).buffer


def restore(path: str | os.PathLike[str], *, into: ArrayBuffer | None = None) -> Snapshot:
    """Like `read`, for a file that holds a snapshot and nothing else."""
    with open(os.fsdecode(path), "rb") as file:
        return read(file, into=into, alone=True)


def write(
    buffer: ArrayBuffer, file: BinaryIO, *, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write a snapshot at the file's position. `metadata` is a small dict that JSON can hold.

    Other threads' calls on this buffer go on meanwhile, and do not show in it.
    """
    freeze(buffer, metadata).write(file)


def read(
    file: BinaryIO,
    *,
    into: ArrayBuffer | None = None,
    alone: bool = False,
    clear: bool = False,
    cls: type[ArrayBuffer] | None = None,
    storage_dir: str | os.PathLike[str] | None = None,
    adapt: bool = False,
) -> Snapshot:
    """Read the snapshot at a seekable file's position, and stop at its end. Raises as `load` does.

    Args:
        into: an empty buffer with the same settings, to fill instead of a new one. It stays empty
            if the snapshot is refused.
        alone: refuse anything after the snapshot.
        clear: empty `into` first, once the checksums and the settings have passed.
        cls: the subclass that a new buffer is to be of.
        storage_dir: where a new buffer keeps its rows.
        adapt: let `into` have a larger capacity, or another `max_uses` that loses no row.
    """
    name = getattr(file, "name", None)
    what = f"the snapshot {name!r}" if isinstance(name, str) else "the snapshot"
    try:
        if into is not None:
            # A buffer cannot give a schema back, so find any damage before it takes one.
            start = file.tell()
            SnapshotReader(file, alone).verify()
            file.seek(start)
        reader = SnapshotReader(file, alone)
        header, buffer = read_header(reader, into, cls, storage_dir=storage_dir, adapt=adapt)
        if clear:
            buffer.clear()
        buffer._core.load(header, Sections(reader, header))
    except (SnapshotError, SchemaError) as error:  # such as a `compress` for no field
        raise SnapshotError(f"cannot load {what}: {error}") from None
    except MemoryError as error:
        raise MemoryError(f"cannot load {what}: {error}") from None
    return Snapshot(buffer, header["metadata"])


def overwrite(buffer: ArrayBuffer, file: BinaryIO) -> None:
    """Replace a buffer's contents from a file that holds a snapshot and nothing else.

    If the snapshot is damaged or has other settings, it is refused, and the buffer keeps its rows.
    """
    read(file, into=buffer, alone=True, clear=True)
    close_writers(buffer)


def close_writers(buffer: ArrayBuffer) -> None:
    """End the open episodes of all writers but the buffer's own calls, as a restart must."""
    for owner in buffer._core.owners() - {0}:
        buffer._core.end_streams(owner)
