"""Ctrl-C, SIGTERM and SIGHUP end the process promptly, whatever it is doing.

No `KeyboardInterrupt` is ever raised: one that lands inside an import of compiled code can be
swallowed, or turned into a crash.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import NoReturn, TypeVar

T = TypeVar("T")

_savers: list[object] = []
_saved = threading.Condition()
_received: list[int] = []


def signals() -> list[signal.Signals]:
    """Return those that end a command. Under nohup, SIGHUP is not among them."""
    is_detached = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_detached else [signal.SIGHUP])]


def install() -> None:
    """Exit at once on a signal, which is right while there is nothing to tidy."""
    _handle(lambda number, _frame: _exit(number))


def ignore() -> None:
    """Keep the status of a command that has finished while the interpreter shuts down."""
    _handle(signal.SIG_IGN)


def run(work: Callable[[], Awaitable[T]], grace: float) -> T:
    """Run `work` in a new event loop. A signal cancels it, and gives it `grace` seconds to end."""
    import asyncio

    async def cancellable() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        with _deferred(lambda: loop.call_soon_threadsafe(task.cancel), grace):
            return await work()

    return asyncio.run(cancellable())


@contextlib.contextmanager
def saving() -> Iterator[None]:
    """Let a block that saves something outlast the grace. One more signal then ends it."""
    with _saved:
        _savers.append(None)
    try:
        yield
    finally:
        with _saved:
            _savers.pop()
            _saved.notify()


def is_preempted() -> bool:
    """Whether the system, and not Ctrl-C, is ending the command."""
    return bool(_received) and _received[0] != signal.SIGINT


@contextlib.contextmanager
def _deferred(stop: Callable[[], object], grace: float) -> Iterator[None]:
    overdue = threading.Event()

    def give_up(number: int) -> None:
        overdue.set()
        with _saved:
            if _savers:
                _say("still saving; interrupt again to leave without it")
            _saved.wait_for(lambda: not _savers)
            _exit(number)

    def on_signal(number: int, _frame: object) -> None:
        if overdue.is_set():
            _exit(number)
        if not _received:
            _received.append(number)
            threading.Timer(grace, give_up, [number]).start()
            stop()

    _handle(on_signal)
    try:
        yield
    finally:
        install()
        if _received:
            _exit(_received[0])


def _handle(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in signals():
        signal.signal(number, handler)


def _exit(number: int) -> NoReturn:
    _say("interrupted")
    os._exit(128 + number)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # Ctrl-C also ends the reader of a pipe
        os.write(2, f"aionet: {text}\n".encode())
