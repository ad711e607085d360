"""What rows, clients and batches cost. The shards share one process, and the clients another."""

import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from bench.harness import Corrupt, Process, Program
from bench.pipeline.libraries import TABLE
from bench.pipeline.roles import BATCH_ROWS
from bench.pipeline.rows import checked_numbers, vector
from bench.replay.memory import resident_bytes
from rbcore import Prioritized, ReplayBuffer
from rbcore.service import ReplayClient, ReplayServer, Table

CONNECTIONS = 512  # within the usual `ulimit -n`
CAPACITY = 4096
CHUNK_ROWS = 64


@contextmanager
def costs(shards: int) -> Iterator[Callable[[float], dict[str, float]]]:
    def spent(method: str, **arguments: Any) -> tuple[int, float, float]:
        """Return the clients' count of their work, and each side's processor time for one."""
        before = [side.call("processor") for side in (serving, acting)]
        count = acting.call(method, **arguments)
        after = [side.call("processor") for side in (serving, acting)]
        return count, (after[0] - before[0]) / count, (after[1] - before[1]) / count

    def run_round(seconds: float) -> dict[str, float]:
        before = serving.call("inserted")
        chunks, chunk, _ = spent("write", seconds=seconds)
        if (inserted := serving.call("inserted") - before) != chunks * CHUNK_ROWS:
            raise Corrupt(f"{chunks * CHUNK_ROWS} rows were flushed, and {inserted} were taken")
        _, all_shards, learner = spent("learn", seconds=seconds)
        return {
            "value": learner,
            "a shard's CPU a batch": all_shards / shards,
            f"a shard's CPU a chunk of {CHUNK_ROWS}": chunk,
            **of_clients,
        }

    with Process(Program(f"{__name__}:servers", {"count": shards})) as serving:
        serving.answer()
        params = {"addresses": serving.call("addresses")}
        with Process(Program(f"{__name__}:clients", params)) as acting:
            acting.answer()
            before = [side.call("memory") for side in (serving, acting)]
            count, admission, _ = spent("crowd")
            of_clients = {
                "a shard's CPU to admit a client": admission,
                "a shard's memory a client": (serving.call("memory") - before[0]) / count,
                "a client's memory a shard": (acting.call("memory") - before[1]) / count,
            }
            yield run_round


@asynccontextmanager
async def servers(count: int) -> AsyncIterator[object]:
    tables = [Table(ReplayBuffer(CAPACITY, sampler=Prioritized(), seed=n)) for n in range(count)]
    async with AsyncExitStack() as stack:
        made = (ReplayServer("tcp://127.0.0.1:0", {TABLE: t}, shared_memory=False) for t in tables)
        addresses = [(await stack.enter_async_context(server)).address for server in made]
        yield SimpleNamespace(
            addresses=lambda: addresses,
            inserted=lambda: sum(table.rows_inserted for table in tables),
            processor=time.process_time,
            memory=resident_bytes,
        )


@asynccontextmanager
async def clients(addresses: list[str]) -> AsyncIterator[object]:
    async def crowd() -> int:
        for _ in range(CONNECTIONS // len(addresses)):
            await stack.enter_async_context(ReplayClient(addresses))
        return CONNECTIONS

    async def write(seconds: float) -> int:
        chunks, deadline = 0, time.monotonic() + seconds
        while not chunks or time.monotonic() < deadline:
            await writer.extend(TABLE, chunk)
            await writer.flush()
            chunks += 1
        return chunks

    async def learn(seconds: float) -> int:
        batches, deadline = 0, time.monotonic() + seconds
        while not batches or time.monotonic() < deadline:
            batch = await learner.sample(TABLE, BATCH_ROWS)
            await learner.update_priorities(TABLE, batch.ids, priorities)
            batches += 1
        checked_numbers("vector", batch, CHUNK_ROWS)
        return batches

    chunk, priorities = vector(np.arange(CHUNK_ROWS)), np.ones(BATCH_ROWS)
    for address in addresses:  # Full, so that a batch is spread over them all.
        async with ReplayClient(address) as filler:
            await filler.extend(TABLE, vector(np.arange(CAPACITY) % CHUNK_ROWS))
    async with AsyncExitStack() as stack:
        writer = await stack.enter_async_context(ReplayClient(addresses))
        # Batches drawn ahead would be counted with the next round's chunks.
        learner = await stack.enter_async_context(ReplayClient(addresses, prefetch=0))
        yield SimpleNamespace(
            crowd=crowd,
            write=write,
            learn=learn,
            processor=time.process_time,
            memory=resident_bytes,
        )
