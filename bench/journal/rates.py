"""Rows a second into a durable queue, and out of it. Each round ends with the queue empty."""

import asyncio
import importlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import numpy as np

from bench.journal.disk import new_folder
from bench.journal.libraries import CAPACITY, Client, Service
from bench.journal.rows import WIDEST, Source, checked_numbers, require_each_once

Round = Callable[[float], Awaitable[float]]

# What a round of taking is given, for each of its seconds, and at most. Beyond 64 MiB of
# journal, our server would take a snapshot as its queue shrinks.
TAKEN_ROWS = 1 << 18


@asynccontextmanager
async def writes(library: str, options: Any, clients: int, width: int) -> AsyncIterator[Round]:
    async def run_round(seconds: float) -> float:
        first, began = source.issued, time.monotonic()
        if not first:  # the warm-up, which must touch all the memory that later rounds use
            seconds *= 20
        await write_rows(writers, source, width, first + CAPACITY, began + seconds)
        elapsed = time.monotonic() - began
        counts = [min(WIDEST, source.issued - at) for at in range(first, source.issued, WIDEST)]
        numbers = [checked_numbers(await writers[0].consume(count)) for count in counts]
        require_each_once(np.concatenate(numbers), first, source.issued)
        await service.compact()
        return (source.issued - first) / elapsed

    source = Source()
    async with serving(library, options) as service, AsyncExitStack() as stack:
        writers = [await stack.enter_async_context(service.connect()) for _ in range(clients)]
        yield run_round


@asynccontextmanager
async def takes(library: str, options: Any, width: int) -> AsyncIterator[Round]:
    async def run_round(seconds: float) -> float:
        first, rows = source.issued, WIDEST * math.ceil(min(seconds, 1) * TAKEN_ROWS / WIDEST)
        await write_rows([client], source, WIDEST, first + rows)
        began = time.monotonic()
        batches = [await client.consume(width) for _ in range(rows // width)]
        elapsed = time.monotonic() - began
        require_each_once(np.concatenate([*map(checked_numbers, batches)]), first, source.issued)
        await service.compact()
        return rows / elapsed

    source = Source()
    async with serving(library, options) as service, service.connect() as client:
        yield run_round


async def write_rows(
    clients: Sequence[Client], source: Source, width: int, stop: int, deadline: float = math.inf
) -> None:
    """Write up to row `stop`, or until the deadline has passed."""

    async def write(client: Client) -> None:
        while source.issued < stop:
            await client.write(source.fresh(min(width, stop - source.issued)))
            if time.monotonic() > deadline:
                return

    await asyncio.gather(*map(write, clients))


@asynccontextmanager
async def serving(library: str, options: Any) -> AsyncIterator[Service]:
    with new_folder() as folder:
        async with importlib.import_module(library).serve(folder, **options) as service:
            yield service
