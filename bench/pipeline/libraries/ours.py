"""rbcore.service, with its default settings."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from bench.pipeline.libraries import TABLE, split
from bench.replay.rows import Columns
from rbcore import ReplayBuffer
from rbcore.service import ReplayClient, ReplayServer, Table


@asynccontextmanager
async def server(example: Columns, capacity: int) -> AsyncIterator[object]:
    table = Table(ReplayBuffer(capacity, seed=0))
    async with ReplayServer("tcp://127.0.0.1:0", {TABLE: table}) as serving:
        yield serving.address, lambda: table.rows_inserted


@asynccontextmanager
async def writer(address: str, example: Columns, width: int) -> AsyncIterator[object]:
    async with ReplayClient(address) as client:
        insert = client.add if width == 1 else client.extend

        async def write(calls: Sequence[Columns]) -> None:
            for fields in calls:
                await insert(TABLE, fields)

        yield partial(split, width=width), write, client.flush


@asynccontextmanager
async def sampler(address: str, size: int) -> AsyncIterator[object]:
    async with ReplayClient(address) as client:
        yield partial(client.sample, TABLE, size)
