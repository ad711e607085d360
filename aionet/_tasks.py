"""Background tasks and waits that hold up under asyncio's and anyio's ways of cancelling."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, Never, TypeVar

import anyio

from aionet._log import get_logger

_log = get_logger(__name__)
_T = TypeVar("_T")


class Tasks:
    """Tasks that end with their owner. Unlike a task group, it never cancels the user's block."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.get_running_loop().create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def start(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None] | None:
        """Run `coroutine` now, and spawn a task for the rest only if it has to wait.

        Until then it has no task of its own, so it must not begin with a time limit or a shield.
        """
        try:
            awaited = coroutine.send(None)
        except StopIteration:
            return None
        return self.spawn(_Suspended(coroutine, awaited))

    async def wait(self, timeout: float) -> None:
        """Give the tasks this long to finish by themselves."""
        if self._running:
            await asyncio.wait(self._running, timeout=timeout)

    async def close(self) -> None:
        """Cancel every task and wait for it. If the caller is cancelled, that is raised after."""
        cancellation = None
        for task in self._running:
            task.cancel()
        with anyio.CancelScope(shield=True):
            while self._running:
                try:
                    await asyncio.wait(self._running)
                except asyncio.CancelledError as error:
                    cancellation = error
        if cancellation is not None:
            raise cancellation

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and task.exception() is not None:
            _log.error("background task failed", exc_info=task.exception())


class _Suspended(Coroutine[Any, Any, None]):
    """The rest of a coroutine that waits for `awaited`. Python 3.11 has no eager tasks."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], awaited: object) -> None:
        self._coroutine, self._untold = coroutine, [awaited]

    def send(self, value: Any) -> Any:
        return self._untold.pop() if self._untold else self._coroutine.send(value)

    def throw(self, error: Any, *_: Any) -> Any:
        self._untold.clear()
        try:
            return self._coroutine.throw(error)
        finally:
            del error  # its traceback holds this frame, and that cycle would pin all the others

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Never:
        raise TypeError("only a task can run this")


async def to_the_end(work: Awaitable[_T]) -> _T:
    """Await `work`, and raise what it does. A cancellation is raised only once it has ended."""
    future = asyncio.ensure_future(work)
    cancellation = None
    with anyio.CancelScope(shield=True):
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation is not None:
        raise cancellation from (None if future.cancelled() else future.exception())
    return future.result()


async def together(
    steps: Iterable[Awaitable[_T]], *, until: str = asyncio.ALL_COMPLETED
) -> list[_T]:
    """Run the steps at once, and return the results of those that have ended, in their order.

    `until` is as `return_when` of `asyncio.wait`. The steps that still run then are cancelled, and
    end before this does, even if it is cancelled. It raises the error of the first step that
    failed, as itself, with the others as its notes.
    """
    pending = list(steps)
    if len(pending) <= 1:
        return [await step for step in pending]
    tasks = [asyncio.ensure_future(step) for step in pending]
    for task in tasks:
        task.add_done_callback(lambda task: task.cancelled() or task.exception())  # not for the log
    try:
        # Even if it is cancelled, this gives each step its first turn, and so its clean-up.
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await to_the_end(asyncio.wait(tasks))
    ended = [task for task in tasks if task in done]
    if until == asyncio.FIRST_COMPLETED:
        del ended[1:]  # a step that fails as an earlier one returns has come too late to matter
    if errors := [error for task in ended if (error := task.exception()) is not None]:
        for other in errors[1:]:
            errors[0].add_note(f"Also: {other}")
        raise errors[0]
    return [task.result() for task in ended]


async def on_thread(function: Callable[[], _T]) -> _T:
    """Call `function` on a thread, and raise what it does. Cancelling waits for it."""
    # Not the loop's own pool, which may be busy, and whose threads would outlive the caller.
    with ThreadPoolExecutor(1, "aionet-work") as pool:
        return await to_the_end(asyncio.get_running_loop().run_in_executor(pool, function))


class Signal:
    """Wakes whoever waits now. Waiters check their own condition again, so none can steal it."""

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    async def wait(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        try:
            await waiter
        finally:
            self._waiters.remove(waiter)

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)


class Line:
    """A lock that goes to tasks in the order in which they came. `length` counts its holder too."""

    def __init__(self) -> None:
        self.length = 0
        self._lock = asyncio.Lock()

    async def __aenter__(self) -> None:
        self.length += 1
        try:
            await self._lock.acquire()
        except BaseException:
            self.length -= 1
            raise

    async def __aexit__(self, *_: object) -> None:
        self.length -= 1
        self._lock.release()


@asynccontextmanager
async def time_limit(timeout: float | None, awaited: Callable[[], str]) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but the TimeoutError says what was waited for."""
    limit = asyncio.timeout(timeout)
    try:
        async with limit:
            yield
    except TimeoutError:
        if limit.expired():
            raise TimeoutError(f"timed out after {timeout:g} s: {awaited()}") from None
        raise


class PeerDeadline:
    """A deadline for a peer, which does not blame the peer for our own blocked loop."""

    _LATE_SECONDS = 0.1
    # A handshake that waited in the kernel meanwhile needs about this many loop turns.
    _GRACE_TURNS = 16
    _LATE_TURN_SECONDS = 0.02
    # A loop that is on time may still have been blocked until just now.
    _PUNCTUAL_TURN_SECONDS = 0.001

    def __init__(self, seconds: float, expired: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._expired = expired
        self._deadline = self._loop.time() + seconds
        self._timer = self._loop.call_later(min(seconds, 1e9), self._check)

    def cancel(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        is_late = self._loop.time() - self._deadline > self._LATE_SECONDS
        delay = self._LATE_TURN_SECONDS if is_late else self._PUNCTUAL_TURN_SECONDS
        self._count_down(self._GRACE_TURNS, delay)

    def _count_down(self, turns: int, delay: float) -> None:
        if turns:
            self._timer = self._loop.call_later(delay, self._count_down, turns - 1, delay)
        else:
            self._expired()
