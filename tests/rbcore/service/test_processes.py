import asyncio
import contextlib
import json
import sys
from pathlib import Path

import numpy as np
import torch

from rbcore.service import ReplayServer
from tests.rbcore.service.rig import LOOPBACK, table_of
from tests.waiting import until

FOR_EVER = 0


@contextlib.asynccontextmanager
async def actor(server, number, rows):
    await server.publish("policy", {"w": torch.tensor([1.5, 2.0], dtype=torch.bfloat16)})
    arguments = [Path(__file__).with_name("actor.py"), server.address, str(number), str(rows)]
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, stdout=asyncio.subprocess.PIPE
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def test_actor_that_writes_rows_and_reads_weights_has_not_loaded_torch():
    table = table_of()
    async with ReplayServer(LOOPBACK, {"t": table}) as server, actor(server, 0, 100) as process:
        output, _ = await process.communicate()
    assert json.loads(output) == {"version": 1, "w": [1.5, 2.0], "torch": False}
    assert len(table) == 100


async def test_each_row_of_two_processes_is_in_the_table_once_and_unchanged():
    table = table_of(100_000)
    losses = []
    async with (
        ReplayServer(LOOPBACK, {"t": table}, on_peer_lost=losses.append) as server,
        actor(server, 0, 50_000) as first,
        actor(server, 1, 50_000) as second,
    ):
        assert [await first.wait(), await second.wait()] == [0, 0]
    assert (table.rows_inserted, losses) == (100_000, [])
    rows = table.buffer.get(table.buffer._core.next_id - np.arange(table.rows_inserted, 0, -1))
    assert (rows["obs"] == rows["n"][:, None]).all()
    for number in (0, 1):
        assert (rows["n"][rows["actor"] == number] == np.arange(50_000)).all()


async def test_flooded_server_still_serves_its_learner_and_reports_a_killed_actor(tmp_path):
    table = table_of()
    losses = []
    options = {"on_peer_lost": losses.append, "peer_timeout": 0.5}
    # Over TCP, so short a peer_timeout would also break a connection that a stall has left unread.
    address = f"unix://{tmp_path}/s"
    async with contextlib.AsyncExitStack() as actors:
        async with ReplayServer(address, {"t": table}, **options) as server:
            doomed = await actors.enter_async_context(actor(server, 0, FOR_EVER))
            other = await actors.enter_async_context(actor(server, 1, FOR_EVER))
            seen = set()
            while seen != {0, 1}:
                seen.update((await table.sample(64))["actor"].tolist())
            target = table.rows_inserted + 100_000
            while table.rows_inserted < target:
                await table.sample(64)

            doomed.kill()
            await until(lambda: losses)
            target = table.rows_inserted + 1000
            await until(lambda: table.rows_inserted > target)
        assert await other.wait() == 3
    assert [loss.peer for loss in losses] == ["actor-0"]
