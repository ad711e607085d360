"""A small journalled server that makes every kind of change, for the files that it leaves."""

import asyncio
import shutil
import tempfile
from unittest import mock

import numpy as np

from rbcore import Fifo, Prioritized, ReplayBuffer, TransitionBuffer
from rbcore.service import Queue, ReplayClient, ReplayServer, Table
from rbcore.service._table import ids
from rbcore.service._table.changes import JumpIds, SkipIds

# In place of the clock, so that the ids in a corpus still name rows in a later run.
FIRST_ID = 1000


def new_tables():
    queued = {"sampler": Fifo(), "max_uses": 1}
    stacked = {"n_step": 2, "frame_stack": 2, "sampler": Prioritized(), "seed": 0}
    return {
        "rows": Table(ReplayBuffer(8, sampler=Prioritized(), max_uses=3, seed=0)),
        "steps": Table(TransitionBuffer(8, **stacked)),
        "jobs": Table(ReplayBuffer(8, **queued), limiter=Queue()),
        "moves": Table(TransitionBuffer(8, n_step=2, **queued), limiter=Queue()),
    }


def leave_files(folder):
    """Fill a new folder with what a crash of the server would leave."""
    with (
        tempfile.TemporaryDirectory() as live,
        mock.patch.object(ids, "time", mock.Mock(time_ns=lambda: FIRST_ID)),
    ):
        asyncio.run(asyncio.wait_for(_serve(live, folder), 60))


async def _serve(live, copy):
    tables = new_tables()
    async with ReplayServer("tcp://127.0.0.1:0", tables, snapshot_dir=live, journal=True) as server:
        await server.publish("policy", np.zeros(1))
        async with ReplayClient(server.address, name="client", prefetch=0) as client:
            for name, table in tables.items():
                await _change(client, name, table)
        while server.status()["clients"]:
            await asyncio.sleep(0.01)
        await tables["rows"].flush()
        shutil.copytree(live, copy)


async def _change(client, name, table):
    async def write(count):
        if isinstance(table.buffer, TransitionBuffer):
            await client.extend(name, _steps(count), stream=np.arange(count) % 2)
        else:
            await client.extend(name, _rows(count))
        await client.flush()

    await write(2)
    await client.clear(name)
    await write(8)
    if isinstance(table.limiter, Queue):
        drawn = (await client.take(name, 5)).ids
        await client.ack(name, drawn[1:4])
        await client.release(name, drawn[:1])
    else:
        drawn = (await client.sample(name, 3, replace=False)).ids
        await client.update_priorities(name, drawn, [0.0, 2.0, 3.0])
    await client.update(name, drawn[:1], {"action": np.ones(1, np.int8)})
    await client.delete(name, drawn[2:3])
    # Only a start makes these two.
    table._gate.apply(SkipIds(16))
    table._gate.apply(JumpIds(16))
    await write(2)
    await client.sample(name, 2)


def _rows(count):
    numbers = np.arange(count, dtype=np.int8)
    return {"action": numbers, "episode": numbers // 3, "seen": {"x": np.ones((count, 2), "f2")}}


def _steps(count):
    numbers = np.arange(count, dtype=np.int8)
    return {
        "obs": numbers[:, None],
        "action": numbers,
        "reward": numbers.astype(np.float32),
        "next_obs": numbers[:, None] + 2,
        "terminated": numbers == 4,
        "truncated": numbers == 7,
    }
