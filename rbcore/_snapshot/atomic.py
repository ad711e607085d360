"""Replacing a file whole or not at all."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP}


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Give a file that takes the place of `path` once the block has ended well.

    The draft always has the same name, so the next save reuses what a killed one left.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {str(target)!r}: it is not a regular file. Name one.")
    if not target.parent.exists():
        raise FileNotFoundError(
            errno.ENOENT,
            f"cannot save to {str(target)!r}: there is no folder {str(target.parent)!r}. "
            "Create it first.",
        )
    draft = target.with_name(f".{target.name}.partial")
    try:
        with _locked(draft) as descriptor:
            try:
                os.ftruncate(descriptor, 0)
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    os.fchmod(descriptor, stat.S_IMODE(target.stat().st_mode) | stat.S_IWUSR)
                with open(descriptor, "wb", closefd=False) as file:
                    yield file
                os.fsync(descriptor)
                os.replace(draft, target)
            except BaseException:
                if _is_at(descriptor, draft):
                    draft.unlink()
                raise
    except OSError as error:
        error.add_note(f"Nothing was saved to {str(target)!r}; an earlier file there is unchanged.")
        raise
    _sync_folder(target.parent)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[int]:
    """Open a file, once no other save is writing it."""
    while True:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            with _where_supported():
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # The save that we waited for has renamed or removed its draft.
            if _is_at(descriptor, path):
                yield descriptor
                return
        finally:
            # Closing alone would leave the lock with any child that was forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with _where_supported():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _where_supported() -> Iterator[None]:
    """Some network file systems have no locks, or cannot sync a folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
