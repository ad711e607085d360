"""The processes of a pipeline, the same for every library."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib import import_module
from itertools import cycle
from time import monotonic  # one clock for all processes
from types import SimpleNamespace
from typing import Any

import numpy as np

from bench.harness import Corrupt
from bench.pipeline.rows import SCHEMAS, checked_numbers, example
from bench.replay.rows import Columns, pieces

BATCH_ROWS = 256
POOL_ROWS = 1024  # an actor sends these over and over, and makes new ones for each round
BURST_ROWS = 256  # between two looks at the clock
KEPT_BATCHES = 8
PREFETCHED_BATCHES = 24  # more than any library holds ready


@asynccontextmanager
async def server(library: str, schema: str, capacity: int, **options: Any) -> AsyncIterator[object]:
    serving = import_module(library).server(example(schema), capacity, **options)
    async with serving as (address, inserted):
        yield SimpleNamespace(address=lambda: address, inserted=inserted)


@asynccontextmanager
async def actor(
    library: str, schema: str, address: str, width: int, **options: Any
) -> AsyncIterator[object]:
    writer = import_module(library).writer(address, example(schema), width, **options)
    async with writer as (prepare, write, flush):
        bursts: list[object] = []

        def load(first: int) -> None:
            pool = SCHEMAS[schema](np.arange(first, first + POOL_ROWS))
            bursts[:] = map(prepare, pieces(pool, BURST_ROWS))

        async def act(seconds: float, at_least: int) -> tuple[int, float, float]:
            rows, began, upcoming = 0, monotonic(), cycle(bursts)
            while rows < at_least or monotonic() < began + seconds:
                await write(next(upcoming))
                rows += BURST_ROWS
            await flush()
            return rows, began, monotonic()

        yield SimpleNamespace(load=load, act=act)


@asynccontextmanager
async def learner(
    library: str, schema: str, address: str, size: int = BATCH_ROWS, **options: Any
) -> AsyncIterator[object]:
    async with import_module(library).sampler(address, size, **options) as sample:
        yield Learner(schema, sample, size)


class Learner:
    def __init__(self, schema: str, sample: Callable[[], Awaitable[Columns]], size: int) -> None:
        self._schema, self._sample, self._size = schema, sample, size
        self._kept: list[Columns] = []
        self._arrivals: list[float] = []
        self._stopping = False

    def start(self, pace: float) -> None:
        """Take `pace` batches a second until `stop`."""
        self._arrivals, self._stopping = [], False
        self._pacing = asyncio.create_task(self._keep_pace(pace))

    async def stop(self, began: float, ended: float) -> int:
        """Return how many batches arrived between the two times."""
        self._stopping = True
        await self._pacing
        return sum(began <= arrival <= ended for arrival in self._arrivals)

    async def race(self, seconds: float) -> float:
        """Return the batches a second, when each is asked for as soon as the last has come."""
        await self._drop_prefetched()
        batches, began = 0, monotonic()
        while (elapsed := monotonic() - began) < seconds:
            await self._take()
            batches += 1
        return batches / elapsed

    async def audit(self, issued: int) -> list[float]:
        """Check the batches kept, and new ones. Return each pool's share of the new ones."""
        await self._drop_prefetched()
        for batch in self._kept:
            checked_numbers(self._schema, batch, issued)
        self._kept.clear()
        drawn = [checked_numbers(self._schema, await self._sample(), issued) for _ in range(4)]
        pools = np.concatenate(drawn) // POOL_ROWS
        return list(np.bincount(pools, minlength=issued // POOL_ROWS) / len(pools))

    async def _keep_pace(self, pace: float) -> None:
        due = monotonic()
        while not self._stopping:
            await self._take()
            self._arrivals.append(monotonic())
            due += 1 / pace
            await asyncio.sleep(max(0, due - monotonic()))

    async def _take(self) -> None:
        batch = await self._sample()
        if len(batch["obs"]) != self._size:
            raise Corrupt(f"a batch has {len(batch['obs'])} rows, not {self._size}")
        if len(self._kept) < KEPT_BATCHES:
            self._kept.append(batch)
        else:
            self._kept[-1] = batch

    async def _drop_prefetched(self) -> None:
        for _ in range(PREFETCHED_BATCHES):
            await self._sample()
