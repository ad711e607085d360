"""Running coroutines side by side until the first one ends."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


async def race(work: Coroutine[Any, Any, T], *helpers: Coroutine[Any, Any, NoReturn]) -> T:
    """Return the result of `work`, unless a helper fails first. Any failure arrives as itself.

    However it ends, cancelling included, all are cancelled at once, and end before it does.
    """
    tasks: list[asyncio.Task[T]] = [asyncio.create_task(each) for each in (work, *helpers)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return min(done, key=tasks.index).result()
