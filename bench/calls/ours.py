"""aionet's calls, with their default settings."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import aionet
from bench.calls import Ask, Forward, Serving

ANY_PORT = "tcp://127.0.0.1:0"


@asynccontextmanager
async def serve(forward: Forward, max_size: int, max_wait: float) -> AsyncIterator[Serving]:
    handlers = {"act": aionet.Batched(forward, max_size=max_size, max_wait=max_wait)}
    async with aionet.Server(ANY_PORT, handlers) as server:
        yield server.address, lambda calls: None


@asynccontextmanager
async def connect(address: str, callers: int, sharing: str) -> AsyncIterator[list[Ask]]:
    async with AsyncExitStack() as stack:
        count = callers if sharing == "none" else 1
        clients = [await stack.enter_async_context(aionet.Client(address)) for _ in range(count)]
        yield [partial(clients[number % count].call, "act") for number in range(callers)]
