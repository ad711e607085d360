"""Windows, groups and the status, through a client."""

import asyncio

import numpy as np
import pytest

import rbcore
from rbcore.service import BlockingReplayClient, ReplayClient
from tests.rbcore.service.rig import served, table_of
from tests.waiting import until


def episode(number, values):
    return {"episode": [number] * len(values), "n": values}


def windows(client, count=1, **options):
    return client.sample_windows("t", count, length=3, by="episode", **options)


def groups(client, count=1, **options):
    return client.sample_groups("t", count, by="episode", **options)


async def test_two_writers_who_use_one_episode_number_never_mix():
    async with served(table_of()) as (server, first), ReplayClient(server.address) as second:
        for n in range(3):
            for client, offset in ((first, 0), (second, 100)):
                await client.add("t", {"episode": 0, "n": offset + n})
                await client.flush()
        expected = {(0, 1, 2), (100, 101, 102)}
        async with ReplayClient(server.address) as learner:
            for _ in range(4):  # the later ones are prefetched
                assert set(map(tuple, (await windows(learner, 64))["n"].tolist())) == expected
            drawn = await groups(learner, 2, replace=False)
            assert {tuple(group["n"].tolist()) for group in drawn} == expected


async def test_padded_windows_bring_their_mask():
    async with served(table_of(sampler=rbcore.Fifo())) as (_, client):
        await client.extend("t", episode(0, [5, 6]))
        batch = await windows(client, pad=True)
    assert batch["n"].tolist() == [[5, 6, 0]]
    assert batch.mask.tolist() == [[True, True, False]]
    assert batch.ids[0, 2] == -1


async def test_weights_follow_the_callers_beta():
    async with served(table_of(sampler=rbcore.Prioritized(alpha=1.0))) as (_, client):
        await client.extend("t", episode(0, [0, 1, 2]), priorities=[1.0] * 3)
        await client.extend("t", episode(1, [3, 4, 5]), priorities=[4.0] * 3)
        batch = await windows(client, 64, beta=0.5)
        assert np.allclose(batch.weights, np.where(batch["n"][:, 0] == 0, 1, 0.5))
        for group in await groups(client, 64, beta=0.5):
            assert np.allclose(group.weights, 1 if group["n"][0] == 0 else 0.5)


@pytest.mark.parametrize("draw", [windows, groups])
async def test_rows_used_up_for_a_cancelled_call_go_to_the_next(draw):
    table = table_of(sampler=rbcore.Fifo(), max_uses=1)
    async with served(table) as (_, client):
        waiting = asyncio.create_task(draw(client))
        await until(lambda: table._gate.waiters)
        await table.extend(episode(0, [0, 1, 2]))
        while not table.rows_sampled:
            await asyncio.sleep(0)
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
        drawn = await draw(client)
    assert (drawn["n"][0] if draw is windows else drawn[0]["n"]).tolist() == [0, 1, 2]


async def test_bad_field_is_refused_and_the_client_goes_on():
    async with served(table_of()) as (_, client):
        await client.extend("t", episode(0, [0, 1, 2]))
        with pytest.raises(rbcore.SchemaError):
            await client.sample_groups("t", 1, by="epsiode")
        with pytest.raises(TypeError, match="must be a field's name"):
            await client.sample_windows("t", 1, length=2, by=["episode", 0])
        assert (await client.status())["tables"]["t"]["size"] == 3


async def test_blocking_client_draws_windows_and_groups_and_reads_the_status():
    def use(address):
        with BlockingReplayClient(address, name="plain") as client:
            client.extend("t", episode(0, [0, 1, 2]))
            assert windows(client)["n"].tolist() == [[0, 1, 2]]
            assert groups(client)[0]["n"].tolist() == [0, 1, 2]
            assert "plain" in [each["name"] for each in client.status()["clients"]]

    async with served(table_of()) as (server, _):
        await asyncio.to_thread(use, server.address)
