"""File work that must neither block the event loop nor be left running."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import anyio

_T = TypeVar("_T")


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


async def on_thread(function: Callable[[], _T]) -> _T:
    """Call `function` on a thread, and raise what it does. Cancelling waits for it."""
    # Not the loop's own pool, which may be busy, and whose threads would outlive the server.
    with ThreadPoolExecutor(1, "replay-snapshot") as pool:
        return await to_the_end(asyncio.get_running_loop().run_in_executor(pool, function))
