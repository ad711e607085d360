"""Blocking work off the event loop, which stops when told and is always waited for."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from aionet._internal import to_the_end

_T = TypeVar("_T")


class Stopped(BaseException):
    """Unwinds a thread whose result nobody wants any more."""


class Stop(threading.Event):
    # How long a thread may wait for anything else before it looks here again.
    CHECK_SECONDS = 0.05

    def check(self) -> None:
        if self.is_set():
            raise Stopped


class Threads:
    """A pool for one call or iteration. Its jobs must look at `stop` often."""

    def __init__(self, count: int = 1) -> None:
        self.stop = Stop()
        self._pool = ThreadPoolExecutor(count, "aionet-source")
        self._jobs: set[asyncio.Future[Any]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def start(self, function: Callable[..., _T], *arguments: object) -> asyncio.Future[_T]:
        job = asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)
        self._jobs.add(job)
        job.add_done_callback(self._forget)
        return job

    async def close(self) -> None:
        """Stop the jobs and wait for the threads. A cancellation is raised only after that."""
        self.stop.set()
        try:
            if self._jobs:
                await to_the_end(asyncio.wait(set(self._jobs)))
        finally:
            self._pool.shutdown()

    def _forget(self, job: asyncio.Future[Any]) -> None:
        self._jobs.discard(job)
        job.exception()  # Only the first failure is raised, and asyncio would log the others.


async def run_stoppable(function: Callable[[Stop], _T]) -> _T:
    """Call `function` on a thread. Cancelling sets the `Stop` that it is given, and then waits."""
    async with Threads() as threads:
        return await outcome(threads.start(function, threads.stop))


async def outcome(job: asyncio.Future[_T]) -> _T:
    """Wait for `job`. Cancelling leaves it alone, so that `Threads.close` still waits for it."""
    await asyncio.wait([job])
    return job.result()
