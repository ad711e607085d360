"""rbcore.service with a list of addresses. Each shard has a process, and may have a slow link."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from bench.harness import Process, Program
from bench.pipeline.libraries import TABLE, split
from bench.replay.rows import Columns
from bench.shards import links
from rbcore import ReplayBuffer
from rbcore.service import ReplayClient, ReplayServer, Table

TOKEN = "bench"  # spares the warning; nothing else can reach these networks


@asynccontextmanager
async def shard(capacity: int, seed: int, is_remote: bool) -> AsyncIterator[object]:
    if is_remote:
        links.require_own_network()
    table = Table(ReplayBuffer(capacity, seed=seed))
    address = "tcp://0.0.0.0:0" if is_remote else "tcp://127.0.0.1:0"
    async with ReplayServer(
        address, {TABLE: table}, token=TOKEN, shared_memory=not is_remote
    ) as serving:
        yield SimpleNamespace(
            pid=os.getpid,
            port=lambda: serving.address.rpartition(":")[2],
            inserted=lambda: table.rows_inserted,
        )


@asynccontextmanager
async def server(
    example: Columns, capacity: int, shards: int, megabits: int | None = None, as_list: bool = True
) -> AsyncIterator[object]:
    """`capacity` is that of all shards together."""
    if megabits:
        links.require_own_network()
    with ExitStack() as stack:
        processes, addresses = [], []
        for number in range(shards):
            params = {"capacity": capacity // shards, "seed": number, "is_remote": bool(megabits)}
            program = Program(f"{__name__}:shard", params, own_network=bool(megabits))
            processes.append(stack.enter_context(Process(program)))
        for number, process in enumerate(processes):
            process.answer()
            host = links.connect(process.call("pid"), number, megabits) if megabits else "127.0.0.1"
            addresses.append(f"tcp://{host}:{process.call('port')}")
        yield (
            addresses if as_list else addresses[0],
            lambda: sum(process.call("inserted") for process in processes),
        )


@asynccontextmanager
async def writer(
    address: list[str], example: Columns, width: int, clients: int = 1
) -> AsyncIterator[object]:
    """A client's rows stay on one shard, so it takes as many clients as shards to use them all."""
    async with AsyncExitStack() as stack:
        opened = [
            await stack.enter_async_context(ReplayClient(address, token=TOKEN))
            for _ in range(clients)
        ]
        inserts = [client.add if width == 1 else client.extend for client in opened]

        async def write(calls: Sequence[Columns]) -> None:
            for number, insert in enumerate(inserts):
                for fields in calls[number::clients]:
                    await insert(TABLE, fields)

        async def flush() -> None:
            await asyncio.gather(*(client.flush() for client in opened))

        yield partial(split, width=width), write, flush


@asynccontextmanager
async def sampler(address: list[str], size: int, **options: Any) -> AsyncIterator[object]:
    async with ReplayClient(address, token=TOKEN, **options) as client:
        yield partial(client.sample, TABLE, size)
