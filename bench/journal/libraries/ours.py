"""A `Queue` of rbcore.service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from bench.journal.libraries import CAPACITY, Service
from bench.journal.server import TABLE, running
from bench.replay.rows import Columns
from rbcore.service import ReplayClient


class Client:
    def __init__(self, client: ReplayClient) -> None:
        self._client = client

    async def write(self, columns: Columns) -> None:
        await self._client.extend(TABLE, columns)
        await self._client.flush()

    async def consume(self, count: int) -> Columns:
        batch = await self._client.take(TABLE, count)
        await self._client.ack(TABLE, batch.ids)
        return batch


@asynccontextmanager
async def connect(address: str) -> AsyncIterator[Client]:
    async with ReplayClient(address) as client:
        yield Client(client)


@asynccontextmanager
async def serve(folder: Path, journal: bool) -> AsyncIterator[Service]:
    async def compact() -> None:
        server.call("save")

    with running(folder, "queue", CAPACITY, journal) as server:
        yield Service(partial(connect, server.call("address")), compact)
