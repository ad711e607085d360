"""Sharing the disk with the journal, whose syncs would queue behind one large write or removal."""

import contextlib
import fcntl
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

_WRITTEN_AT_ONCE = 4 << 20
_FREED_AT_ONCE = 16 << 20


def paced(file: BinaryIO) -> BinaryIO:
    """Return a stand-in for `file` that can only be written to, and syncs as it goes."""
    return cast("BinaryIO", _PacedFile(file))


class _PacedFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._unsynced = 0

    def write(self, data: bytes) -> int:
        if self._unsynced >= _WRITTEN_AT_ONCE:
            self._file.flush()
            os.fdatasync(self._file.fileno())
            self._unsynced = 0
        self._unsynced += len(data)
        return self._file.write(data)


@contextlib.contextmanager
def freeing_slowly(paths: Iterable[Path]) -> Iterator[None]:
    """Give back, piece by piece, the room of those of `paths` that the block removes for good."""
    with contextlib.ExitStack() as stack:
        files = []
        for path in paths:
            with contextlib.suppress(OSError):
                if path.stat().st_size > _FREED_AT_ONCE:
                    files.append(stack.enter_context(path.open("r+b")))
        yield
        for file in files:
            with contextlib.suppress(OSError):  # Closing frees the rest.
                _shrink(file.fileno())


def _shrink(descriptor: int) -> None:
    status = os.fstat(descriptor)
    if status.st_nlink:
        return
    # This raises while anyone else has the file open, as a backup might.
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    for size in reversed(range(0, status.st_size, _FREED_AT_ONCE)):
        os.ftruncate(descriptor, size)
        os.fsync(descriptor)
