"""The run's own thread, and its way back to the event loop."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio

from training._errors import Abandoned

T = TypeVar("T")


class Worker:
    """Runs one blocking function on a thread, which may in turn start tasks on the loop."""

    def __init__(self, on_cancel: Callable[[], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self._on_cancel = on_cancel
        self._cancelled = False
        self._tasks: set[asyncio.Future[Any]] = set()

    async def run(self, function: Callable[[], T]) -> T:
        """Return what `function` returns, or raise what it raises.

        Cancelling cancels the tasks that the thread has started, and waits for the thread to
        reach its next `check`, however often it is cancelled meanwhile.
        """
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        finished = asyncio.Event()

        def main() -> None:
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)
            self.loop.call_soon_threadsafe(finished.set)

        # A daemon, so that a loop that is closed under the run cannot hang the interpreter's exit.
        thread = threading.Thread(
            target=contextvars.copy_context().run, args=(main,), name="aionet-run", daemon=True
        )
        thread.start()
        try:
            await finished.wait()
        except asyncio.CancelledError as cancellation:
            self._cancel()
            await _wait_regardless(finished)
            thread.join()
            if isinstance(error := outcome.exception(), Exception):
                # A time-out would hide a note on the cancellation, and a failure matters more.
                raise error from cancellation
            raise
        thread.join()
        if isinstance(outcome.exception(), Abandoned):
            raise asyncio.CancelledError
        return outcome.result()

    def check(self) -> None:
        """On the thread: unwind it if the run has been cancelled."""
        if self._cancelled:
            raise Abandoned

    def start(self, work: Awaitable[T]) -> "concurrent.futures.Future[T]":
        """On the thread: await `work` in a task. The thread must wait for it before it ends."""
        result: concurrent.futures.Future[T] = concurrent.futures.Future()
        self.loop.call_soon_threadsafe(self._start_task, work, result)
        return result

    def _start_task(self, work: Awaitable[T], result: "concurrent.futures.Future[T]") -> None:
        def report(task: asyncio.Future[T]) -> None:
            self._tasks.discard(task)
            if task.cancelled():
                result.set_exception(Abandoned())
            elif (error := task.exception()) is not None:
                result.set_exception(error)
            else:
                result.set_result(task.result())

        try:
            task = asyncio.ensure_future(work, loop=self.loop)
        except Exception as error:  # A future of another loop.
            result.set_exception(error)
            return
        self._tasks.add(task)
        task.add_done_callback(report)
        if self._cancelled:
            task.cancel()

    def _cancel(self) -> None:
        self._cancelled = True
        self._on_cancel()
        for task in self._tasks:
            task.cancel()


async def _wait_regardless(event: asyncio.Event) -> None:
    # The shield stops an anyio scope from cancelling again at every loop turn. Task.cancel
    # breaks through it, hence the loop.
    with anyio.CancelScope(shield=True):
        while not event.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await event.wait()
