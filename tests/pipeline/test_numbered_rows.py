"""Rows from two actor processes are each in the buffer once, unchanged."""

import asyncio
import sys

import numpy as np

import rbcore
from rbcore.service import ReplayServer, SamplesPerInsert, Table
from tests.training.cli.command import ROOT
from training._recipes import cartpole, load_recipe
from training._recipes.hosting import local_actors
from training._recipes.job import Job
from training._recipes.recipe import RecipeRun

ROWS = 5000

WRITER = """
import asyncio, sys
import numpy as np
from rbcore.service import ReplayClient

async def write(address, actor, rows):
    payload = np.empty(9, np.int64)
    async with ReplayClient(address, max_pending_rows=128) as client:
        for number in range(rows):
            payload[:] = np.random.default_rng([actor, number]).integers(2**63, size=9)
            await client.add("replay", {"actor": actor, "number": number, "payload": payload})

asyncio.run(write(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
"""


def in_order_added(buffer):
    batch = buffer.sample(len(buffer), replace=False)
    return buffer.get(np.sort(batch.ids))


async def test_every_numbered_row_of_two_processes_is_stored_once_and_unchanged():
    buffer = rbcore.ReplayBuffer(4 * ROWS)
    async with ReplayServer("tcp://127.0.0.1:0", {"replay": Table(buffer)}) as server:
        writers = [
            await asyncio.create_subprocess_exec(
                sys.executable, "-c", WRITER, server.address, str(actor), str(ROWS)
            )
            for actor in range(2)
        ]
        assert [await writer.wait() for writer in writers] == [0, 0]

    rows = in_order_added(buffer)
    assert len(buffer) == 2 * ROWS
    for actor in range(2):
        own = rows["actor"] == actor
        sent = [np.random.default_rng([actor, n]).integers(2**63, size=9) for n in range(ROWS)]
        np.testing.assert_array_equal(rows["number"][own], np.arange(ROWS))
        np.testing.assert_array_equal(rows["payload"][own], sent)


async def test_the_recipes_actors_store_each_step_once_with_its_own_successors(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    settings = cartpole.Settings(env="tests.pipeline.envs:Numbered-v0", max_pending_rows=16)
    buffer = rbcore.TransitionBuffer(1_000_000, n_step=2, gamma=0.5)
    table = Table(buffer, limiter=SamplesPerInsert(1, min_size=64))

    async def draw_until_both_have_written_plenty():
        counts = {}
        while len(counts) < 2 or min(counts.values()) < 1000:
            counts.update((await table.sample(32))["obs"].tolist())
            await asyncio.sleep(0.001)

    async with ReplayServer("tcp://127.0.0.1:0", {"replay": table}) as server:
        run = RecipeRun("cartpole", settings, folder=None, resume=False, progress=None)
        job = Job(load_recipe("cartpole"), settings)
        async with local_actors(run, job, server.address, needs_all=False) as actors:
            await actors.supervise(draw_until_both_have_written_plenty())

    rows = in_order_added(buffer)
    assert len(buffer) == table.rows_inserted
    processes = np.unique(rows["obs"][:, 0])
    assert len(processes) == 2
    for process in processes:
        own = {key: column[rows["obs"][:, 0] == process] for key, column in rows.items()}
        count = np.arange(len(own["obs"]))
        paid = count + own["action"] / 4
        # Every seven steps hold an episode truncated after five, and one terminated after two.
        goes_on = ~np.isin(count % 7, (4, 6)) & (count < count[-1])
        after = count + 1 + goes_on
        np.testing.assert_array_equal(own["obs"][:, 1], count)
        np.testing.assert_array_equal(own["next_obs"].T, [np.full_like(count, process), after])
        np.testing.assert_array_equal(own["reward"], paid + goes_on * np.roll(paid, -1) / 2)
        np.testing.assert_array_equal(own["discount"], (after % 7 != 0) * 0.5 ** (after - count))
