"""Keeps an `async with` block open in a thread of its own, for synchronous callers."""

import asyncio
import concurrent.futures
import contextlib
import os
import selectors
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")

# A signal that comes just before a thread blocks does not wake it, so each wait is cut into these.
_SIGNAL_CHECK_SECONDS = 0.2


class _IdleSelector(selectors.DefaultSelector):
    """Lets go of `lock` while the event loop has nothing to do."""

    def __init__(self, lock: threading.Lock) -> None:
        super().__init__()
        self._lock = lock

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._lock.release()
        try:
            return super().select(timeout)
        finally:
            self._lock.acquire()


class LoopThread:
    """`owner` is the public class's name, for errors.

    Attributes:
        lock: held by the loop while it runs anything, so that another thread that holds it may
            touch the loop's objects.
        is_open: whether calls are taken.
    """

    def __init__(self, block: contextlib.AbstractAsyncContextManager[Any], owner: str) -> None:
        self.lock = threading.Lock()
        self.is_open = False
        self._block = block
        self._owner = owner
        self._thread = threading.Thread(target=self._run, name=owner, daemon=True)
        self._entered = threading.Event()
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._forked = False

    def enter(self) -> None:
        """Enter the block. If that fails or is interrupted, the thread has ended."""
        if self._thread.ident is not None:
            raise RuntimeError(f"a {self._owner} connects once. Make a new one.")
        _started.add(self)
        self._loop = asyncio.SelectorEventLoop(_IdleSelector(self.lock))
        self._leaving: asyncio.Future[BaseException | None] = self._loop.create_future()
        self._main = self._loop.create_task(self._hold_open())
        try:
            self._thread.start()
            _wait_for(self._entered)
        except BaseException:
            self._abandon()
            raise
        if not self.is_open:
            self._join()

    def leave(self, error: BaseException | None) -> None:
        """Leave the block as if with `error`. Whatever this raises, the thread has ended."""
        if self._forked:
            return  # the connection is the parent's
        try:
            with self.lock:
                self.is_open = False
            self._loop.call_soon_threadsafe(self._leaving.set_result, error)
            _wait_for(self._ended)
        except BaseException:
            self._abandon()
            raise
        self._join()

    def _check_open(self) -> None:
        if self._forked:
            raise RuntimeError(
                f"this {self._owner} belongs to the process that this one was forked from. "
                "Make a new one here."
            )
        if not self.is_open:
            raise RuntimeError(
                f"this {self._owner} is not open. Use it inside `with {self._owner}(...)`."
            )

    def call(
        self, function: Callable[..., Coroutine[Any, Any, _T]], /, *args: Any, **options: Any
    ) -> _T:
        """Run a coroutine function in the loop. Interrupting the wait cancels it."""
        with self.lock:
            self._check_open()
            future = asyncio.run_coroutine_threadsafe(function(*args, **options), self._loop)
        try:
            while not future.done():
                with contextlib.suppress(TimeoutError):  # the wait's; the call's own is returned
                    future.exception(_SIGNAL_CHECK_SECONDS)
            return future.result()
        except concurrent.futures.CancelledError:
            self._check_open()
            raise
        finally:
            future.cancel()

    def _run(self) -> None:
        try:
            with self.lock, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.get_loop().run_until_complete(self._main)
        except BaseException as error:
            self._error = error
        finally:
            self._entered.set()
            self._ended.set()

    async def _hold_open(self) -> None:
        await self._block.__aenter__()
        self.is_open = True
        self._entered.set()
        try:
            error = await asyncio.shield(self._leaving)
        except asyncio.CancelledError as cancellation:
            error = cancellation
        self.is_open = False
        # Not raised here: a KeyboardInterrupt would stop the loop.
        await self._block.__aexit__(None if error is None else type(error), error, None)

    def _abandon(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed already
            self._loop.call_soon_threadsafe(self._main.cancel)
        if self._thread.ident is not None:
            self._thread.join()

    def _join(self) -> None:
        self._thread.join()
        if self._error is not None:
            raise self._error

    def _disown(self) -> None:
        self._forked = True
        self.is_open = False
        self.lock = threading.Lock()  # its holder may not exist in this process


def _wait_for(event: threading.Event) -> None:
    while not event.wait(_SIGNAL_CHECK_SECONDS):
        pass


_started: weakref.WeakSet[LoopThread] = weakref.WeakSet()


def _disown_all() -> None:
    for thread in _started:
        thread._disown()


os.register_at_fork(after_in_child=_disown_all)
