"""Servers, clients and handlers for the tests of calls."""

import asyncio
from contextlib import asynccontextmanager

import aionet
from tests.aionet.pairs import LOOPBACK
from tests.waiting import until

OPEN_CALLS = 256  # the bound that docs/topics/memory.md gives


def echo(value):
    return value


@asynccontextmanager
async def served(handlers=None, address=LOOPBACK, *, server=None, client=None):
    """Yield a server, which has "echo" too, and one client of it."""
    async with (
        aionet.Server(address, {"echo": echo, **(handlers or {})}, **(server or {})) as serving,
        aionet.Client(serving.address, **(client or {})) as calling,
    ):
        yield serving, calling


class Held:
    """A handler that waits for `release`, and then returns what it was given."""

    def __init__(self):
        self.started, self.cancelled = [], []
        self._released = asyncio.Event()

    async def __call__(self, value):
        self.started.append(value)
        try:
            await self._released.wait()
        except asyncio.CancelledError:
            self.cancelled.append(value)
            raise
        return value

    def release(self):
        self._released.set()

    async def has_started(self, count=1):
        await until(lambda: len(self.started) >= count)


def start(client, name, values, **options):
    return [asyncio.create_task(client.call(name, value, **options)) for value in values]


async def outcomes(calls):
    return await asyncio.gather(*calls, return_exceptions=True)


async def cancel(*calls):
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)
    assert all(call.cancelled() for call in calls)


async def settle(client):
    """Return once the server has acted on all that this client's tasks have sent."""
    await asyncio.sleep(0)
    assert await client.call("echo", "settled") == "settled"
