"""Locking a file, and replacing one whole or not at all."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from aionet._log import get_logger

_log = get_logger(__name__)

# What some network file systems answer, which have no locks or cannot sync a folder.
_UNSUPPORTED = {errno.EBADF, errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP}

_held: dict[object, int] = {}  # the descriptors of this process's locks


@contextlib.contextmanager
def locked(
    path: Path, flags: int = os.O_WRONLY | os.O_CREAT, *, wait: bool = False
) -> Iterator[int]:
    """Open a file or folder with `flags`, and give its descriptor while nobody else can lock it.

    A forked child gets neither the lock nor the descriptor.

    Raises:
        BlockingIOError: somebody else has the lock, and `wait` is false.
    """
    key = object()
    descriptor = _held[key] = os.open(path, flags, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            if not wait:
                _log.warning("cannot lock out a second writer", path=str(path), cause=str(error))
        yield descriptor
    finally:
        if _held.pop(key, None) is not None:
            # A child that was forked outside Python's sight still shares the lock.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Give a file that takes the place of `path`, on disk, once the block has ended well.

    The draft always has the same name, so the next write reuses what a killed one left. A symbolic
    link at `path` is replaced, not followed.
    """
    draft = path.with_name(f".{path.name}.partial")
    try:
        with _drafting(draft) as descriptor:
            try:
                os.ftruncate(descriptor, 0)
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    os.fchmod(descriptor, stat.S_IMODE(path.stat().st_mode) | stat.S_IWUSR)
                with open(descriptor, "r+b", closefd=False) as file:
                    yield file
                os.fsync(descriptor)
                os.replace(draft, path)
            except BaseException:
                if _is_at(descriptor, draft):
                    draft.unlink()
                raise
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        error.add_note(f"Nothing was saved to {str(path)!r}; an earlier file there is unchanged.")
        raise
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Put on disk which files a folder holds. Until then, a power cut can undo a rename."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _drafting(draft: Path) -> Iterator[int]:
    while True:
        with locked(draft, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, wait=True) as descriptor:
            # Otherwise the writer that we waited for has renamed or removed its draft.
            if _is_at(descriptor, draft):
                yield descriptor
                return


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _close_copies() -> None:
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_close_copies)
