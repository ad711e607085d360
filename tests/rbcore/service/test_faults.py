"""Real processes, under cut connections and a killed server."""

import asyncio
import contextlib
import sys
from pathlib import Path

import numpy as np
import pytest

from rbcore.service import ReplayClient, ReplayServer, SamplesPerInsert
from tests.proxy import CuttingProxy
from tests.rbcore.service.rig import LOOPBACK, held, table_of


@contextlib.asynccontextmanager
async def running(script, *args):
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, Path(__file__).with_name(script), *map(str, args)]
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        process.stdin.close()
        await process.communicate()


async def answer(process):
    return (await process.stdout.readline()).decode().strip()


async def ask(process, line):
    process.stdin.write(f"{line}\n".encode())
    return await answer(process)


async def finish(process):
    process.stdin.close()
    return await process.wait()


async def test_each_flushed_row_of_eight_writers_arrives_once_through_cuts_within_the_ratio():
    ratio, tolerance, rounds, rows = 2, 200, 4, 500
    total = 8 * rounds * rows
    table = table_of(total, SamplesPerInsert(ratio, min_size=50, tolerance=tolerance))
    leads, losses = [], []
    settle = table._gate.settle

    def watched_settle():  # it follows every insertion and every draw
        settle()
        leads.append(ratio * table.rows_inserted - table.rows_sampled)

    async def learn():
        while True:
            await learner.sample("t", 50)

    async def drive(number):
        async with running("writer.py", proxy.address, number) as writer:
            for flushed in range(rows, rounds * rows + 1, rows):
                assert await ask(writer, rows) == str(flushed)
                own = np.array(held(table))[np.array(held(table, "writer")) == number]
                assert own.tolist() == list(range(flushed))
            assert await finish(writer) == 0

    table._gate.settle = watched_settle
    async with (
        ReplayServer(LOOPBACK, {"t": table}, on_peer_lost=losses.append) as server,
        CuttingProxy(server.address, cuts=100, max_bytes=(6000, 1500)) as proxy,
        ReplayClient(server.address) as learner,
        asyncio.TaskGroup() as tasks,
    ):
        learning = tasks.create_task(learn())
        await asyncio.wait([tasks.create_task(drive(number)) for number in range(8)])
        learning.cancel()
    assert (table.rows_inserted, losses) == (total, [])
    assert proxy.is_done
    assert min(proxy.cuts) > 10
    assert tolerance - ratio < max(map(abs, leads)) <= tolerance


async def everything(client):
    batch = await client.sample("t", await client.size("t"), replace=False)
    return batch, sorted(zip(batch["writer"].tolist(), batch["n"].tolist(), strict=True))


def of_both_writers(numbers):
    return [(writer, n) for writer in (0, 1) for n in numbers]


async def test_after_a_kill_the_snapshot_is_back_clients_go_on_and_old_ids_hit_no_new_row(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        start = stack.enter_async_context
        first = await start(running("server.py", LOOPBACK, tmp_path))
        address = await answer(first)
        writers = [await start(running("writer.py", address, number)) for number in (0, 1)]

        async def write(rows):
            return await asyncio.gather(*(ask(writer, rows) for writer in writers))

        async with ReplayClient(address, peer_timeout=60) as learner:
            await write(10)
            await ask(first, "snapshot")
            await write(10)
            old, rows = await everything(learner)
            assert rows == of_both_writers(range(20))

            first.kill()
            await first.wait()
            waiting = asyncio.create_task(learner.sample("t", 1))
            assert await answer(await start(running("server.py", address, tmp_path))) == address
            assert (await waiting)["n"][0] < 10
            assert (await everything(learner))[1] == of_both_writers(range(10))

            assert await write(30) == ["50", "50"]
            new, rows = await everything(learner)
            assert rows == of_both_writers([*range(10), *range(20, 50)])
            assert not np.isin(old.ids, new.ids).any()
            await learner.update_priorities("t", old.ids, np.ones(40))
            assert (await learner.status())["tables"]["t"]["stale_updates"] == 40
            with pytest.raises(KeyError):
                await learner.get("t", old.ids)
            with contextlib.suppress(KeyError):
                await learner.delete("t", old.ids)
            assert (await everything(learner))[1] == rows
            assert [await finish(writer) for writer in writers] == [0, 0]
