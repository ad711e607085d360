"""File work that must neither block the event loop nor be left running."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from aionet._internal import to_the_end

_T = TypeVar("_T")


async def on_thread(function: Callable[[], _T]) -> _T:
    """Call `function` on a thread, and raise what it does. Cancelling waits for it."""
    # Not the loop's own pool, which may be busy, and whose threads would outlive the server.
    with ThreadPoolExecutor(1, "replay-snapshot") as pool:
        return await to_the_end(asyncio.get_running_loop().run_in_executor(pool, function))
