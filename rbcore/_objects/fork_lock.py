"""A lock that a forked child never waits for in vain."""

import os
import threading
import time
import weakref
from contextlib import AbstractContextManager
from typing import NoReturn

# A middleware may itself be waiting for the thread that forks.
_PATIENCE_SECONDS = 1.0


class Locked:
    """Has a reentrant `lock`, for which a fork waits, so that the child gets a whole state."""

    lock: AbstractContextManager[object]

    def _make_lock(self) -> None:
        self.lock = self._real_lock = threading.RLock()
        _owners[id(self)] = self


class _Abandoned(AbstractContextManager[object]):
    def __enter__(self) -> NoReturn:
        raise RuntimeError(
            "This process was forked while another thread was inside a long call on this buffer, "
            "so its copy may be half changed. Fork between calls, or make the buffer in the child."
        )

    def __exit__(self, *_: object) -> None:
        pass


_owners: weakref.WeakValueDictionary[int, Locked] = weakref.WeakValueDictionary()
_forking = threading.local()


def _usable() -> list[Locked]:
    # Unlike iterating, `valuerefs` is safe while another thread makes a buffer.
    owners = (reference() for reference in _owners.valuerefs())
    return [owner for owner in owners if owner is not None and owner.lock is owner._real_lock]


def _hold_all() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    _forking.held = []
    for owner in _usable():
        if owner._real_lock.acquire(timeout=max(0, deadline - time.monotonic())):
            _forking.held.append(owner)


def _release_all() -> None:
    for owner in vars(_forking).pop("held", ()):
        owner._real_lock.release()


def _release_in_child() -> None:
    _release_all()
    for owner in _usable():
        if owner._real_lock.acquire(blocking=False):
            owner._real_lock.release()
        else:
            owner.lock = _Abandoned()


os.register_at_fork(
    before=_hold_all, after_in_parent=_release_all, after_in_child=_release_in_child
)
