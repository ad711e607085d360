"""Keeps a client's `async with` block open in a thread of its own, for synchronous callers.

Ctrl-C can strike a caller between any two of its instructions. So callers wait only on plain
locks, which it cannot leave half taken, and only the loop's thread touches tasks.
"""

import asyncio
import contextlib
import functools
import os
import selectors
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from aionet._calls.conversation import is_hosted_by_running_loop

_T = TypeVar("_T")

# A signal that comes just before a thread blocks does not wake it, so each wait is cut into these.
_SIGNAL_CHECK_SECONDS = 0.2


class _Selector(selectors.DefaultSelector):
    """Lets go of `lock` while the event loop has nothing to do, and takes other threads' requests.

    It calls those before the loop's turn begins, so a task that one starts runs in that very turn.
    """

    def __init__(self, lock: threading.Lock) -> None:
        super().__init__()
        self._lock = lock
        self._requests: deque[Callable[[], object]] = deque()
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._alarm_key = self.register(self._alarm, selectors.EVENT_READ)

    def request(self, callback: Callable[[], object]) -> None:
        """From any thread: have the loop's thread call this, unless the loop has closed."""
        self._requests.append(callback)
        try:  # noqa: SIM105
            self._bell.send(b"\0")
        except OSError:  # it is closed, or full of earlier calls to wake up
            pass

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._lock.release()
        try:
            events = super().select(timeout)
        finally:
            self._lock.acquire()
        for index, (key, _) in enumerate(events):
            if key is self._alarm_key:
                del events[index]
                self._alarm.recv(256)
                while self._requests:
                    self._requests.popleft()()
                break
        return events

    def close(self) -> None:
        super().close()
        self._bell.close()
        self._alarm.close()


class _Job:
    """One coroutine, for which one caller waits. Its methods run in the loop."""

    __slots__ = ("ended", "error", "function", "task", "value")

    def __init__(self, function: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        self.function = function
        self.ended = threading.Lock()
        self.ended.acquire()
        self.task: asyncio.Task[None] | None = None
        self.value: Any = None
        self.error: BaseException | None = None

    def start(self) -> asyncio.Task[None]:
        self.task = asyncio.create_task(self._run())
        return self.task

    def cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()

    async def _run(self) -> None:
        try:
            self.value = await self.function()
        except BaseException as error:
            self.error = error
        self.task = None
        self.ended.release()


class LoopThread:
    """`owner` is the public class's name, and `instead` what to use on a loop, both for errors.

    Attributes:
        lock: held by the loop while it runs anything, so that another thread that holds it may
            touch the loop's objects.
        is_open: whether calls are taken.
    """

    def __init__(
        self,
        block: contextlib.AbstractAsyncContextManager[Any],
        addresses: Sequence[str],
        owner: str,
        instead: str,
    ) -> None:
        self.lock = threading.Lock()
        self.is_open = False
        self._block, self._addresses = block, list(addresses)
        self._owner, self._instead = owner, instead
        self._thread = threading.Thread(target=self._run, name=owner, daemon=True)
        self._entering, self._running = threading.Lock(), threading.Lock()
        self._has_ended = False
        self._error: BaseException | None = None
        self._forked = False

    def enter(self) -> None:
        """Enter the block. If that fails or is interrupted, the thread has ended."""
        self._check_caller()
        if self._thread.ident is not None:
            raise RuntimeError(f"a {self._owner} connects once. Make a new one.")
        _started.add(self)
        self._entering.acquire()
        self._running.acquire()
        selector = _Selector(self.lock)
        self._loop, self._schedule = asyncio.SelectorEventLoop(selector), selector.request
        self._leaving: asyncio.Future[BaseException | None] = self._loop.create_future()
        self._main = self._loop.create_task(self._hold_open())
        try:
            self._thread.start()
            self._wait_for(self._entering)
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
            if error is None:
                self._check_caller()
            with self.lock:
                self.is_open = False
            self._loop.call_soon_threadsafe(self._leaving.set_result, error)
            self._wait_for(self._running)
        except BaseException:
            self._abandon()
            raise
        self._join()

    def call(
        self, function: Callable[..., Coroutine[Any, Any, _T]], /, *args: Any, **options: Any
    ) -> _T:
        """Run a coroutine function in the loop. Interrupting the wait cancels it."""
        self._check_caller()
        self._check_open()
        job = _Job(functools.partial(function, *args, **options))
        try:
            self._schedule(job.start)
            answered = self._wait_for(job.ended)
        except BaseException:
            self._schedule(job.cancel)
            raise
        value: _T = self._outcome(job, answered)
        return value

    async def call_from_loop(
        self, function: Callable[..., Coroutine[Any, Any, _T]], /, *args: Any
    ) -> _T:
        """Like `call`, for a task of another event loop. Cancelling the task cancels it."""
        self._check_open()
        job, loop = _Job(functools.partial(function, *args)), asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(ended.set)

        self._schedule(lambda: job.start().add_done_callback(wake))
        try:
            while not (ended.is_set() or self._has_ended):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SIGNAL_CHECK_SECONDS):
                        await ended.wait()
        except BaseException:
            self._schedule(job.cancel)
            raise
        value: _T = self._outcome(job, job.ended.acquire(blocking=False))
        return value

    def _outcome(self, job: _Job, answered: bool) -> Any:
        if not answered or isinstance(job.error, asyncio.CancelledError):
            self._check_open()
        if job.error is not None:
            raise job.error
        return job.value

    def _wait_for(self, lock: threading.Lock) -> bool:
        """Return True once the loop's thread has released `lock`, or False if it never will."""
        while not lock.acquire(timeout=_SIGNAL_CHECK_SECONDS):
            if self._has_ended:
                return lock.acquire(blocking=False)
        return True

    def _check_caller(self) -> None:
        for address in filter(is_hosted_by_running_loop, self._addresses):
            raise RuntimeError(
                f"this thread's event loop runs the server at {address}, which cannot answer "
                f"while a {self._owner} blocks it. Use {self._instead} here, or move this code "
                "to another thread, as with `await asyncio.to_thread(...)`."
            )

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

    def _run(self) -> None:
        try:
            with self.lock, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.get_loop().run_until_complete(self._main)
        except BaseException as error:
            self._error = error
        finally:
            self._has_ended = True
            with contextlib.suppress(RuntimeError):  # it has been released already
                self._entering.release()
            self._running.release()

    async def _hold_open(self) -> None:
        await self._block.__aenter__()
        self.is_open = True
        self._entering.release()
        try:
            error = await asyncio.shield(self._leaving)
        except asyncio.CancelledError as cancellation:
            error = cancellation
        self.is_open = False
        # Not raised here: a KeyboardInterrupt would stop the loop.
        await self._block.__aexit__(None if error is None else type(error), error, None)

    def _abandon(self) -> None:
        self._schedule(self._main.cancel)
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


_started: weakref.WeakSet[LoopThread] = weakref.WeakSet()


def _disown_all() -> None:
    for thread in _started:
        thread._disown()


os.register_at_fork(after_in_child=_disown_all)
