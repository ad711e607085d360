"""A `RolloutQueue`, its generator and its learner, in a process each."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace

from bench.harness import Process, Program
from bench.journal.disk import new_folder
from bench.rollouts.rows import BATCH, CAPACITY, GROUP, Tally, groups_of, ready_groups
from rbcore import Ragged
from rbcore.service import ReplayClient, ReplayServer, RolloutQueue

TABLE = "rollouts"
SCHEMA = {"number": "int64", "prompt": "int64", "tokens": ("int32", (None,))}


@asynccontextmanager
async def server(journal: bool) -> AsyncIterator[object]:
    queue = RolloutQueue(CAPACITY, schema=SCHEMA, group_by="prompt", group_size=GROUP, expire=300)
    with new_folder() if journal else nullcontext() as folder:
        async with ReplayServer(
            "tcp://127.0.0.1:0", {TABLE: queue}, snapshot_dir=folder, journal=journal
        ) as served:
            yield SimpleNamespace(address=lambda: served.address)


@asynccontextmanager
async def generator(address: str) -> AsyncIterator[object]:
    ready = [Ragged(*group) for group in ready_groups()]
    async with ReplayClient(address) as client:

        async def put(start: int, stop: int) -> None:
            for group in groups_of(range(start, stop), ready):
                await client.extend(TABLE, group)
            await client.flush()

        yield SimpleNamespace(put=put)


@asynccontextmanager
async def rate(journal: bool) -> AsyncIterator[Callable[[float], Awaitable[float]]]:
    with Process(Program(f"{__name__}:server", {"journal": journal})) as serving:
        serving.answer()
        address, tally = serving.call("address"), Tally()
        with Process(Program(f"{__name__}:generator", {"address": address})) as generating:
            generating.answer()
            async with ReplayClient(address) as client:

                async def run_round(seconds: float) -> float:
                    rows, numbers = tally.begin(seconds), []
                    generating.request("put", start=rows.start, stop=rows.stop)
                    for _ in rows[::BATCH]:
                        batch = await client.take(TABLE, BATCH)
                        numbers.append(batch["number"].copy())
                        await client.ack(TABLE, batch.ids)
                    figure = tally.end(numbers, batch["tokens"])
                    generating.answer()
                    return figure

                yield run_round
