"""SIGTERM and SIGHUP as the cancellation of a block."""

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from signal import (
    SIG_BLOCK,
    SIG_IGN,
    SIG_SETMASK,
    SIGHUP,
    SIGTERM,
    Signals,
    getsignal,
    pthread_sigmask,
    set_wakeup_fd,
    signal,
)
from typing import Any

_SIGNALS = (SIGTERM, SIGHUP)


class SignalScope:
    """One block of `cancel_on_signal`."""

    signal: Signals | None
    """The first signal that came while the block ran, or None."""

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self.signal = None
        self._task = task
        self._earlier_requests = task.cancelling()
        self._has_cancelled = False
        self._is_open = True

    def _receive(self, number: int) -> None:
        if self.signal is None:
            self.signal = Signals(number)
            # A handler runs between any two bytecodes, where a task must not be touched.
            self._task.get_loop().call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self._is_open:
            self._has_cancelled = self._task.cancel()

    def _close(self) -> bool:
        """Return whether this scope, and nothing outside it, has cancelled the task."""
        self._is_open = False
        return self._has_cancelled and self._task.uncancel() <= self._earlier_requests


class _Handlers:
    """Holds the signals for all open blocks, which may end in any order."""

    def __init__(self) -> None:
        self._scopes: list[SignalScope] = []
        self._replaced: dict[int, Any] = {}
        self._forking = threading.local()

    def add(self, scope: SignalScope) -> None:
        if not self._scopes:
            self._open_wakeup()
        self._scopes.append(scope)
        for number in _SIGNALS:
            # None is a handler from outside Python, which could not be put back.
            if number not in self._replaced and getsignal(number) not in (SIG_IGN, None):
                self._replaced[number] = signal(number, self._on_signal)

    def remove(self, scope: SignalScope) -> None:
        if self._scopes == [scope]:
            self._put_back()
            self._loop.remove_reader(self._reader.fileno())
            self._forward()
            self._forget()
        elif scope in self._scopes:  # in a forked child it is not
            self._scopes.remove(scope)

    def before_fork(self) -> None:
        # Python drops a signal that reaches the child before the old handlers are back.
        self._forking.mask = pthread_sigmask(SIG_BLOCK, _SIGNALS) if self._scopes else None

    def after_fork(self) -> None:
        if (mask := getattr(self._forking, "mask", None)) is not None:
            pthread_sigmask(SIG_SETMASK, mask)

    def after_fork_in_child(self) -> None:
        if self._scopes:
            self._put_back()
            self._forget()
        self.after_fork()

    def _on_signal(self, number: int, _frame: object) -> None:
        for scope in self._scopes:
            scope._receive(number)

    def _open_wakeup(self) -> None:
        # A loop runs the handlers of `add_signal_handler` when their numbers come through the
        # wake-up descriptor, whatever Python's handler is. So it is told only of other signals.
        self._loop = asyncio.get_running_loop()
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._loop.add_reader(self._reader.fileno(), self._forward)
        self._old_wakeup = set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)

    def _forward(self) -> None:
        with contextlib.suppress(OSError):
            numbers = bytes(n for n in self._reader.recv(4096) if n not in self._replaced)
            if numbers and self._old_wakeup != -1:
                os.write(self._old_wakeup, numbers)

    def _put_back(self) -> None:
        """Whatever the block itself has installed meanwhile stays."""
        if (current := set_wakeup_fd(self._old_wakeup)) != self._writer.fileno():
            set_wakeup_fd(current)
        for number, old in self._replaced.items():
            if getsignal(number) == self._on_signal:
                signal(number, old)

    def _forget(self) -> None:
        self._reader.close()
        self._writer.close()
        self._replaced.clear()
        self._scopes.clear()
        del self._loop


_handlers = _Handlers()
os.register_at_fork(
    before=_handlers.before_fork,
    after_in_parent=_handlers.after_fork,
    after_in_child=_handlers.after_fork_in_child,
)


@contextlib.contextmanager
def cancel_on_signal() -> Iterator[SignalScope]:
    """Let SIGTERM and SIGHUP cancel this block, so that what is open in it closes properly.

    The program goes on after the block, where the scope's `signal` is the signal, or None. The
    task is cancelled once, so clean-up can still await, and further signals do nothing. A signal
    cancels every block that is open, and any other cancellation passes through.

    A signal that is being ignored stays ignored. The old handlers, those of
    `loop.add_signal_handler` too, come back when the block ends, and at once in a forked child.

    Raises:
        RuntimeError: this is not the main thread, or no asyncio task is running.
    """
    scope = SignalScope(_main_threads_task())
    _handlers.add(scope)
    try:
        yield scope
    except BaseException as error:
        if not (scope._close() and isinstance(error, asyncio.CancelledError)):
            raise
    else:
        scope._close()
    finally:
        _handlers.remove(scope)


def _main_threads_task() -> asyncio.Task[Any]:
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError(
            "cancel_on_signal() works only in the main thread, where Python handles signals. "
            "Use it there, and cancel this thread's task from it."
        )
    with contextlib.suppress(RuntimeError):
        if (task := asyncio.current_task()) is not None:
            return task
    raise RuntimeError("cancel_on_signal() needs a task to cancel. Use it inside an `async def`.")
