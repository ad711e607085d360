"""A `Queue` of rbcore.service."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

from bench.journal.libraries import CAPACITY, Service
from bench.journal.round_trip import MOST_ROWS
from bench.journal.server import TABLE, running
from bench.replay.rows import Columns
from rbcore.service import BlockingReplayClient, ReplayClient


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


class Adder:
    def __init__(self, client: BlockingReplayClient) -> None:
        self._client = client

    def add(self, row: Columns) -> None:
        self._client.add(TABLE, row)
        self._client.flush()

    def drain(self) -> Columns:
        return self._client.sample(TABLE, self._client.size(TABLE))


@contextmanager
def adding(folder: Path) -> Iterator[Adder]:
    with (
        running(folder, "queue", MOST_ROWS, journal=False) as server,
        BlockingReplayClient(server.call("address")) as client,
    ):
        yield Adder(client)
