"""What a snapshot of a large table costs those who use it meanwhile."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import numpy as np

from bench.harness import Corrupt, Process, Program
from bench.journal.disk import new_folder
from bench.journal.rows import ROW, WIDEST, Source, checked_numbers
from bench.journal.server import TABLE, running
from rbcore.service import ReplayClient

WIDTH = 256  # of a chunk, and of a batch

Round = Callable[[float], Awaitable[dict[str, float]]]


@asynccontextmanager
async def pauses(rows: int, journal: bool) -> AsyncIterator[Round]:
    """A round is one snapshot. Its figure is the longer of the longest sample and turn."""

    async def run_round(seconds: float) -> dict[str, float]:
        server.call("note_memory")
        before = writer.call("start")
        saving = asyncio.create_task(asyncio.to_thread(server.call, "watch_save"))
        longest = await sample_until(client, saving.done)
        saved, written = await saving, writer.call("stop")
        if (inserted := server.call("inserted")) != written:
            raise Corrupt(f"the writer flushed {written} rows, and the table took {inserted}")
        if saved["size"] < rows * ROW.itemsize:
            raise Corrupt("the snapshot is too small to hold the table")
        return {
            "value": max(longest, saved["turn"]),
            "longest sample": longest,
            "longest turn": saved["turn"],
            "rise in memory": saved["rise"] / (rows * ROW.itemsize),
            "saving": saved["seconds"],
            "writer": (written - before) / saved["seconds"],
        }

    with new_folder() as folder, running(folder, "prioritized", rows, journal) as server:
        params = {"address": server.call("address"), "rows": rows}
        with Process(Program("bench.journal.saving:writing", params)) as writer:
            writer.answer()
            # Prefetching would hide a pause.
            async with ReplayClient(params["address"], prefetch=0) as client:
                yield run_round


async def sample_until(client: ReplayClient, is_over: Callable[[], bool]) -> float:
    """Sample and set priorities, and return the longest that a sample took."""
    random, longest = np.random.default_rng(0), 0.0
    while not is_over():
        began = time.monotonic()
        batch = await client.sample(TABLE, WIDTH)
        longest = max(longest, time.monotonic() - began)
        checked_numbers(batch)
        await client.update_priorities(TABLE, batch.ids, random.uniform(0.5, 2, WIDTH))
    return longest


class Writer:
    """Writes flat out from `start` to `stop`. Both return how many rows it has flushed."""

    def __init__(self, client: ReplayClient, source: Source) -> None:
        self._client, self._source = client, source
        self._is_stopping = False

    def start(self) -> int:
        self._is_stopping = False
        self._task = asyncio.create_task(self._write())
        return self._source.issued

    async def stop(self) -> int:
        self._is_stopping = True
        await self._task
        return self._source.issued

    async def _write(self) -> None:
        while not self._is_stopping:
            await self._client.extend(TABLE, self._source.fresh(WIDTH))
        await self._client.flush()


@asynccontextmanager
async def writing(address: str, rows: int) -> AsyncIterator[Writer]:
    """Fill the table first."""
    source = Source()
    async with ReplayClient(address) as client:
        while source.issued < rows:
            await client.extend(TABLE, source.fresh(WIDEST))
        await client.flush()
        yield Writer(client, source)
