import asyncio

import numpy as np
import pytest

import aionet
import rbcore
from rbcore.service import ReplayClient, ServerFinished, ServerRestarted
from tests.rbcore.service.rig import all_rows, numbers, table_of
from tests.rbcore.service.shards.rig import (
    addresses_of,
    reconnect,
    sites_of,
    until_present,
)
from tests.soak import shards as soak
from tests.waiting import until


def prioritized():
    return table_of(sampler=rbcore.Prioritized(alpha=1.0))


async def test_the_others_serve_while_one_is_away_and_it_is_used_when_it_returns(tmp_path):
    async with (
        sites_of(tmp_path, 2, prioritized) as sites,
        ReplayClient(addresses_of(sites), prefetch=0) as client,
    ):
        await sites[0].table.extend(numbers(0, 5), priorities=np.full(5, 1.0))
        await sites[1].table.extend(numbers(5, 10), priorities=np.full(5, 4.0))
        ids = await client.ids("t")
        await sites[0].crash()
        await until_present(client, False, True)

        batch = await client.sample("t", 100)
        assert set(batch["n"]) == set(range(5, 10))
        assert (batch.weights == 1).all()
        assert await client.size("t") == 5
        assert (await client.status())["shards"][0] is None
        await client.update_priorities("t", ids, np.full(10, 2.0))
        with pytest.raises(TimeoutError):
            await client.get("t", ids, timeout=0.05)
        getting = asyncio.create_task(client.get("t", ids))

        await sites[0].start()
        assert (await getting)["n"].tolist() == list(range(10))
        assert (await client.priorities("t", ids)).tolist() == [1] * 5 + [2] * 5
        assert set((await client.sample("t", 1000))["n"]) == set(range(10))


async def test_after_peer_timeout_a_writer_moves_and_is_told_once(tmp_path):
    async with (
        sites_of(tmp_path, 2, table_of) as sites,
        ReplayClient(addresses_of(sites), peer_timeout=1) as client,
    ):
        await client.extend("t", numbers(0, 3))
        await client.flush()
        home = sites[0]
        await home.cut()
        await client.extend("t", numbers(3, 7))
        with pytest.raises(ServerRestarted) as raised:
            await client.flush()
        assert raised.value.unconfirmed == 4
        await client.add("t", {"n": 7})
        await client.flush()

        reconnect(home)
        await until_present(client, True, True)
        assert await client.size("t") == 4
        assert [all_rows(site.table)["n"].tolist() for site in sites] == [[0, 1, 2], [7]]


async def test_with_every_shard_away_calls_raise_as_a_single_clients_do(tmp_path):
    async with (
        sites_of(tmp_path, 2, table_of) as sites,
        ReplayClient(addresses_of(sites), peer_timeout=1) as client,
    ):
        for site in sites:
            await site.cut()
        with pytest.raises(TimeoutError):
            await client.size("t", timeout=0.05)
        for call in client.sample("t", 1), client.add("t", {"n": 1}), client.latest("policy"):
            with pytest.raises(aionet.PeerLost, match="every shard is away"):
                await call
        with pytest.raises(TimeoutError):
            await ReplayClient(addresses_of(sites), connect_timeout=0.1).__aenter__()


async def test_a_client_opens_without_one_shard_and_that_one_gets_the_newest_weights(tmp_path):
    async with sites_of(tmp_path, 2, table_of, accept_weights=True) as sites:
        await sites[1].cut()
        async with ReplayClient(addresses_of(sites), connect_timeout=0.5) as learner:
            for value in 1, 2:
                await learner.publish("policy", {"w": np.full(2, value)})
            reconnect(sites[1])
            for _ in range(2):
                async with ReplayClient(sites[1].address) as reader:
                    version, weights = await reader.latest("policy")
                assert (version, weights["w"].tolist()) == (2, [2, 2])
                await sites[1].restart()


async def test_a_reader_of_weights_turns_to_another_shard(tmp_path):
    async with (
        sites_of(tmp_path, 2, table_of, accept_weights=True) as sites,
        ReplayClient(addresses_of(sites)) as learner,
        ReplayClient(addresses_of(sites)) as actor,
    ):
        await learner.publish("policy", {"w": np.ones(2)})
        waiting = asyncio.create_task(actor.latest("policy", newer_than=1))
        await asyncio.sleep(0.05)
        await sites[actor._subscriber._first].cut()
        await learner.publish("policy", {"w": np.zeros(2)})
        assert (await waiting)[0] == 2


async def test_writers_learn_that_the_shards_have_finished(tmp_path):
    async def write(addresses):
        async with ReplayClient(addresses) as client:
            while True:
                await client.add("t", {"n": 1})
                await asyncio.sleep(0.001)

    async with sites_of(tmp_path, 2, table_of) as sites:
        writing = asyncio.create_task(write(addresses_of(sites)))
        await until(lambda: sites[0].table.rows_inserted)
        for site in sites:
            await site.server.finish()
        with pytest.raises(ServerFinished):
            await writing


@pytest.mark.parametrize("how", ["kill", "freeze"])
async def test_every_flushed_row_is_there_once_whatever_befalls_the_shards(tmp_path, how):
    report = await soak.run(tmp_path, how, blows=2, seed=0)
    assert report["flushed and there once"] == report["flushed"] > 0
    assert report["there more than once"] == report["there but never sent"] == 0
