"""Waits on a condition, so that no test depends on a sleep being long enough."""

import asyncio
import time

# Only a test that is failing waits this long.
PATIENCE = 120
POLL = 0.002


async def until(condition):
    """Return the first true value of `condition()`, while the loop runs."""
    async with asyncio.timeout(PATIENCE):
        while not (value := condition()):
            await asyncio.sleep(POLL)
    return value


def wait_until(condition):
    """Return the first true value of `condition()`, for tests without a loop."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(5 * POLL)
    return value
