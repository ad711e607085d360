"""One caller's changes apply in order, or not at all, whatever makes some of them wait."""

import asyncio
import contextlib
import threading

import numpy as np
import pytest

import rbcore
from rbcore.service import Queue, ReplayClient, ReplayServer
from tests.rbcore.service.rig import LOOPBACK, numbers, served, table_of
from tests.waiting import until


@contextlib.asynccontextmanager
async def paused(table):
    """As during a snapshot."""
    go = threading.Event()
    pause = asyncio.create_task(table._gate.lend(go.wait))
    try:
        await until(lambda: table._gate.paused)
        yield
    finally:
        go.set()
        await pause


async def started(*calls):
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.sleep(0)
    return asyncio.gather(*tasks)


async def everything(table):
    return sorted((await table.sample(len(table), replace=False))["n"].tolist())


def cut(client):
    client._session.visit.conversation.channel.on_break("cut by the test")


async def test_clear_that_timed_out_in_a_pause_wipes_no_later_row():
    table = table_of()
    async with served(table) as (_, client):
        await client.extend("t", numbers(0, 3))
        await client.flush()
        async with paused(table):
            with pytest.raises(TimeoutError, match="it is paused"):
                await client.clear("t", timeout=0)
            await client.extend("t", numbers(3, 5))
            await client.size("t")
        await client.flush()
    assert await everything(table) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("remote", [False, True])
async def test_changes_that_wait_out_a_pause_keep_their_order(remote):
    table = table_of()
    async with served(table) as (_, client):
        ids = await table.extend(numbers(0, 2))
        caller, name = (client, ["t"]) if remote else (table, [])
        async with paused(table):
            calls = await started(
                caller.update(*name, ids, numbers(10, 12)),
                caller.get(*name, ids),
                caller.extend(*name, numbers(2, 4)),
                caller.clear(*name),
                caller.add(*name, {"n": 4}),
            )
            await client.size("t")
        assert (await calls)[1]["n"].tolist() == [10, 11]
        await client.flush()
    assert await everything(table) == [4]


async def test_first_write_is_not_passed_while_it_sets_the_schema():
    table = table_of()
    async with served(table) as (_, client):
        await asyncio.gather(
            client.extend("t", numbers(0, 3)), client.clear("t"), client.add("t", {"n": 3})
        )
    assert await everything(table) == [3]


async def test_changes_made_while_the_connection_is_broken_keep_their_order():
    table = table_of()
    async with served(table) as (_, client):
        await client.extend("t", numbers(0, 3))
        cut(client)
        await (await started(client.clear("t"), client.extend("t", numbers(3, 5)), client.flush()))
    assert await everything(table) == [3, 4]


async def test_call_does_not_pass_rows_that_only_wait_for_credit():
    table = table_of()
    async with served(table, {"queue_bytes": 2048}) as (_, client):
        await client.add("t", {"n": 0})
        await client.flush()
        async with paused(table):
            while not client._writers["t"]._lane.cost_waiting:
                await client.extend("t", numbers(0, 25))
            clearing = await started(client.clear("t"))
            await client.status()
        await clearing
        await client.flush()
    assert table.rows_inserted > 50
    assert len(table) == 0


async def test_draw_passes_the_rows_that_a_full_queue_holds_back():
    table = table_of(4, Queue(), sampler=rbcore.Fifo(), max_uses=1)
    async with served(table, {"queue_bytes": 2048}) as (_, client):
        await client.extend("t", numbers(0, 25))
        written = 25
        while not client._writers["t"]._lane.cost_waiting:
            await client.extend("t", numbers(written, written := written + 25))
        drawn = [(await client.sample("t", 1))["n"][0] for _ in range(written)]
    assert drawn == list(range(written))


async def test_reads_are_not_passed_while_large_answers_wait_to_leave():
    table = table_of()
    async with (
        ReplayServer(LOOPBACK, {"t": table}, queue_bytes=4096) as server,
        ReplayClient(server.address) as client,
    ):
        ids = await table.extend({"x": np.ones((2, 100_000), np.uint8)})
        *batches, _ = await asyncio.gather(
            *(client.get("t", ids) for _ in range(4)), client.delete("t", ids)
        )
    assert [batch["x"].sum() for batch in batches] == [200_000] * 4
    assert len(table) == 0


async def test_prefetched_batches_go_even_if_nobody_waits_for_the_change():
    table = table_of()
    ids = await table.extend(numbers(0, 1))
    async with served(table) as (_, client):
        for _ in range(3):
            await client.sample("t", 1)
        updating = asyncio.create_task(client.update("t", ids, {"n": [7]}))
        while not client._session.connection.lane("t")._sent or (await table.get(ids))["n"] != 7:
            await asyncio.sleep(0)
        updating.cancel()
        await client.size("t")
        assert (await client.sample("t", 1))["n"] == 7
