"""Without a journal, every row that a restart loses is counted; and other bounds on delivery."""

import asyncio
import warnings

import numpy as np
import pytest

import aionet
import rbcore
from rbcore.service import ReplayClient, SamplesPerInsert, ServerFinished, ServerRestarted, Table
from tests.rbcore.service.rig import Site, numbers, queue_of, served, table_of
from tests.waiting import until


@pytest.fixture
def heard():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", RuntimeWarning)
        yield lambda: [str(each.message) for each in caught if each.category is RuntimeWarning]


async def test_each_restart_that_loses_flushed_rows_gives_one_warning_with_the_count(
    tmp_path, heard
):
    async with (
        Site(tmp_path, lambda: {"t": table_of()}, journal=False) as site,
        ReplayClient(site.address) as client,
        ReplayClient(site.address) as idle,
    ):
        await idle.add("t", {"n": 0})
        await client.extend("t", numbers(0, 30))
        await asyncio.gather(client.flush(), idle.flush())
        await site.server.snapshot()
        for restarts in (1, 2):
            await client.extend("t", numbers(0, 100))
            await client.flush()
            await site.restart()
            assert [await each.size("t") for each in (client, idle)] == [31, 31]
            await client.flush()
            assert len(heard()) == restarts
            assert "has lost 100 of this client's rows" in heard()[-1]
        await client.extend("t", numbers(0, 5))
        await client.flush()
        await site.restart("stop")
        assert (await client.size("t"), len(heard())) == (36, 2)


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("ending", [ServerFinished, aionet.PeerLost])
async def test_the_last_error_counts_what_no_earlier_one_did(tmp_path, heard, flushes, ending):
    async with Site(tmp_path, lambda: {"t": queue_of(4)}, journal=False) as site:
        with pytest.raises(ending) as raised:  # noqa: PT012
            async with ReplayClient(site.address, peer_timeout=1) as client:
                await client.extend("t", numbers(0, 11))
                await until(lambda: client._writers["t"].rows_done == 4)
                await site.restart("stop")
                await until(heard)
                if flushes:
                    with pytest.raises(ServerRestarted) as told:
                        await client.flush()
                    assert (told.value.unconfirmed, told.value.rolled_back) == (7, 0)
                await client.extend("t", numbers(0, 2))
                await client.size("t")
                await (site.server.finish() if ending is ServerFinished else site.stop())
                await client.latest("never")
    assert raised.value.unconfirmed == (2 if flushes else 9)
    assert "has lost 7 of" in heard()[0]


async def test_prefetched_batches_that_are_dropped_do_not_count_against_the_ratio():
    table = table_of(50, SamplesPerInsert(8, min_size=20))

    async def write():
        while True:
            await table.add({"n": 0})

    async with served(table) as (_, client):
        writing = asyncio.create_task(write())
        for _ in range(300):
            batch = await client.sample("t", 16)
            await client.update("t", batch.ids, {"n": np.ones(16, int)})
        writing.cancel()
        await asyncio.wait([writing])
    assert table.rows_sampled == 300 * 16
    assert abs(300 * 16 - 8 * table.rows_inserted) <= table.limiter.tolerance + 3 * 16


async def test_groups_that_are_too_large_are_refused_before_they_are_built():
    table = table_of(2000)
    await table.extend({"g": np.arange(2000) // 1000, "x": np.ones((2000, 10_000), np.uint8)})
    async with served(table, {"max_message_bytes": 16 << 20}) as (_, client):
        with pytest.raises(ValueError, match=r"1\d\d\d or more rows .* max_message_bytes"):
            await client.sample_groups("t", 1024, by="g")
        assert table.rows_sampled == 0
        assert len((await client.sample_groups("t", 1, by="g"))[0].ids) == 1000


async def test_a_client_that_reads_nothing_is_owed_one_batch():
    table = table_of(10)
    await table.extend({"x": np.ones((10, 100_000), np.uint8)})
    async with served(table, {"queue_bytes": 1 << 20}, prefetch=0) as (server, client):
        await client.sample("t", 1)
        [session] = server._sessions
        session.channel._pump._can_write = False
        calls = asyncio.gather(*(client.sample("t", 20) for _ in range(3)))
        await until(lambda: session._ports["t"].open_draws == 2)
        assert table.rows_sampled == 1 + 20
        session.channel.on_break("cut by the test")
        assert len(await calls) == 3


async def test_the_loop_runs_while_a_large_table_is_indexed_and_large_weights_are_copied():
    table = Table(rbcore.ReplayBuffer(1_000_000))
    await table.extend({"g": np.arange(1_000_000) % 1000})
    async with served(table) as (server, client):
        drawing = asyncio.create_task(client.sample_windows("t", 2, length=4, by="g"))
        while not (drawing.done() or table._gate.paused):
            await asyncio.sleep(0)
        assert "indexed" in server.status()["tables"]["t"]["waiting"]
        assert np.diff((await drawing).ids).tolist() == [[1000] * 3] * 2

        weights, turns = {"w": np.arange(20 << 20, dtype=np.int32)}, 0
        publishing = asyncio.create_task(server.publish("policy", weights))
        while not publishing.done():
            turns += 1
            await asyncio.sleep(0)
        assert turns > 3
        np.testing.assert_array_equal((await client.latest("policy"))[1]["w"], weights["w"])
