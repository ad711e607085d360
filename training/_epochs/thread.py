"""The run's own thread, and its way back to the event loop."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from aionet._internal import to_the_end
from training._errors import Abandoned

T = TypeVar("T")


class RunThread:
    """Runs one blocking function on a thread, which may in turn start tasks on the loop."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._abandoned = False
        self._tasks: set[asyncio.Future[Any]] = set()

    async def run(self, function: Callable[[], T], *, on_cancel: Callable[[], None]) -> T:
        """Return what `function` returns, or raise what it raises.

        Cancelling calls `on_cancel`, which must `abandon` the thread. It then waits for the thread
        to reach its next `check`, however often it is cancelled meanwhile.
        """
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        finished = self.loop.create_future()

        def main() -> None:
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)
            self.loop.call_soon_threadsafe(finished.set_result, None)

        # A daemon, so that a loop that is closed under the run cannot hang the interpreter's exit.
        thread = threading.Thread(
            target=contextvars.copy_context().run, args=(main,), name="aionet-run", daemon=True
        )
        thread.start()
        try:
            await asyncio.wait([finished])
        except asyncio.CancelledError as cancellation:
            on_cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await to_the_end(finished)
            thread.join()
            if isinstance(error := outcome.exception(), Exception):
                # A time-out would hide a note on the cancellation, and a failure matters more.
                raise error from cancellation
            raise
        thread.join()
        if isinstance(outcome.exception(), Abandoned):
            raise asyncio.CancelledError
        return outcome.result()

    def abandon(self) -> None:
        """On the loop: make the next `check` raise, and cancel the tasks of the thread."""
        self._abandoned = True
        for task in self._tasks:
            task.cancel()

    def check(self) -> None:
        """On the thread: unwind it if it has been abandoned."""
        if self._abandoned:
            raise Abandoned

    def start(self, work: Awaitable[T]) -> "concurrent.futures.Future[T]":
        """On the thread: await `work` in a task. The thread must wait for it before it ends."""
        result: concurrent.futures.Future[T] = concurrent.futures.Future()
        self.loop.call_soon_threadsafe(self._start_task, work, result)
        return result

    def clean_up(self, work: Coroutine[Any, Any, None]) -> None:
        """On the thread: await `work` even if abandoned. So it must have a time limit."""
        with contextlib.suppress(concurrent.futures.CancelledError):
            asyncio.run_coroutine_threadsafe(work, self.loop).result()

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
        if self._abandoned:
            task.cancel()
