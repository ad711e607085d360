"""Weights that clients publish, and the rules for their versions."""

import asyncio

import numpy as np
import pytest
import torch

from rbcore.service import BlockingReplayClient, ReplayClient, ReplayServer
from rbcore.service._server.weight_port import WeightPort
from tests.rbcore.service.rig import LOOPBACK, Site, cancel, raw_client, served, table_of
from tests.waiting import until

ACCEPT = {"accept_weights": True}


def tables():
    return {"t": table_of()}


def site_of(folder, journal):
    return Site(folder, tables, journal=journal, accept_weights=True)


async def test_a_clients_weights_reach_others_as_they_were_at_the_call():
    weights = {"w": np.arange(3 << 20), "b": torch.ones(2, dtype=torch.bfloat16), "step": 7}
    async with (
        served(table_of(), ACCEPT) as (server, client),
        ReplayClient(server.address) as other,
    ):
        assert await client.publish("policy", weights, timeout=0) == 1
        weights["w"] += 1
        version, got = await other.latest("policy", tensors=True, timeout=0)
        assert (version, got["step"], got["b"].dtype) == (1, 7, torch.bfloat16)
        assert torch.equal(got["w"], torch.arange(3 << 20))
        assert await server.publish("policy", 0) == 2
        assert await asyncio.gather(*(client.publish("policy", n) for n in "abc")) == [3, 4, 5]
        assert await other.latest("policy") == (5, "c")


async def test_a_server_takes_no_weights_unless_told_to():
    async with served(table_of()) as (server, client):
        with pytest.raises(ValueError, match="accept_weights=True"):
            await client.publish("policy", 1)
        assert server.status()["weights"] == {}
    with pytest.raises(TypeError, match="accept_weights must be True or False"):
        ReplayServer(LOOPBACK, {}, accept_weights="no")


@pytest.mark.parametrize("side", [0, 1], ids=["server", "client"])
async def test_a_given_version_must_rise(side):
    async with served(table_of(), ACCEPT) as both:
        publish, client = both[side].publish, both[1]
        assert await publish("policy", "a", version=10) == 10
        for version in (10, 3):
            with pytest.raises(
                ValueError, match=f"version={version} does not rise.* at version 10"
            ):
                await publish("policy", "b", version=version)
        with pytest.raises(ValueError, match="version must be at least 1"):
            await publish("policy", "b", version=0)
        with pytest.raises(TypeError, match="whole number"):
            await publish("policy", "b", version=11.5)
        with pytest.raises(TypeError, match="'model'"):
            await publish("policy", {"model": object()})
        assert await client.latest("policy") == (10, "a")
        assert await publish("policy", "c") == 11


@pytest.mark.parametrize("setting", ["max_weight_bytes", "max_message_bytes"])
async def test_either_side_bounds_the_weights(setting):
    large = np.zeros(20_000, np.uint8)
    async with served(table_of(), ACCEPT | {setting: 10_000}) as both:
        for side in both:
            with pytest.raises(ValueError, match=f"the server's {setting} is 10000"):
                await side.publish("policy", large)
    async with served(table_of(), ACCEPT, **{setting: 10_000}) as (server, client):
        await server.publish("policy", large)
        for call in (client.publish("policy", large), client.latest("policy")):
            with pytest.raises(ValueError, match=f"the client's {setting} is 10000"):
                await call


async def test_weights_may_be_larger_than_a_message():
    limits = {"max_message_bytes": 10_000, "max_weight_bytes": 1 << 20, "shared_memory": False}
    async with served(table_of(), ACCEPT | limits, **limits) as (_, client):
        await client.publish("policy", np.arange(20_000))
        assert (await client.latest("policy"))[1].tolist() == list(range(20_000))


@pytest.mark.parametrize("journal", [True, False])
async def test_a_client_publishes_its_newest_again_under_the_same_number(tmp_path, journal):
    async with (
        site_of(tmp_path, journal) as site,
        ReplayClient(site.address) as learner,
        ReplayClient(site.address) as actor,
    ):
        await learner.publish("policy", "old", version=4)
        await learner.publish("policy", np.arange(100_000), version=5)
        assert (await actor.latest("policy"))[0] == 5
        waiting = asyncio.create_task(actor.latest("policy", newer_than=5))
        for _ in range(2):
            await site.restart()
            async with ReplayClient(site.address) as newcomer:
                version, weights = await newcomer.latest("policy")
            assert (version, weights.tolist()) == (5, list(range(100_000)))
            await actor.size("t")
        assert await learner.publish("policy", "new", version=6) == 6
        assert await waiting == (6, "new")


@pytest.mark.parametrize("journal", [True, False])
async def test_of_two_publishers_the_later_ones_weights_come_back(tmp_path, journal):
    async with (
        site_of(tmp_path, journal) as site,
        ReplayClient(site.address) as first,
        ReplayClient(site.address) as second,
    ):
        await first.publish("policy", "first")
        await second.publish("policy", "second")
        await site.restart()
        for client in (first, second):
            await client.size("t")
            await client.publish("other", 0)  # which comes after its own repeats
        assert await first.latest("policy") == (2, "second")


async def test_weights_from_before_a_restart_never_replace_later_ones(tmp_path):
    async with site_of(tmp_path, False) as site, ReplayClient(site.address) as client:
        await client.publish("policy", "old", version=9)
        await site.restart()
        await site.server.publish("policy", "new")
        await client.size("t")
        await client.publish("other", 0)
        assert await client.latest("policy") == (1, "new")


@pytest.mark.parametrize("operation", ["upload", "publish"])
async def test_a_crash_during_publish_is_only_a_delay(tmp_path, monkeypatch, operation):
    reached, original = asyncio.Event(), getattr(WeightPort, operation)

    async def unanswered(*args):
        await original(*args)
        reached.set()
        await asyncio.Event().wait()

    async with site_of(tmp_path, True) as site, ReplayClient(site.address) as client:
        with monkeypatch.context() as patch:
            patch.setattr(WeightPort, operation, unanswered)
            publishing = asyncio.create_task(client.publish("p", np.arange(3 << 20), version=7))
            await reached.wait()
            await site.crash()
        await site.start()
        assert await publishing == 7
        version, weights = await client.latest("p")
        assert version == 7
        np.testing.assert_array_equal(weights, np.arange(3 << 20))


async def test_a_cancelled_publish_leaves_no_draft_and_the_old_version():
    async with served(table_of(), ACCEPT) as (server, client):
        await client.publish("policy", "old")
        [port] = [session._weight_port for session in server._sessions]
        publishing = asyncio.create_task(client.publish("policy", np.zeros(5 << 20)))
        while port._draft is None:
            await asyncio.sleep(0)
        await cancel(publishing)
        del publishing
        await until(lambda: port._draft is None)
        assert await client.latest("policy") == (1, "old")


@pytest.mark.parametrize(
    "change",
    [
        {"size": -1},
        {"size": 7},
        {"places": []},
        {"places": [(1, (2,), "")]},
        {"places": [(0, (-2,), "")]},
        {"places": [(0, (0, 1 << 62, 1 << 62), "")]},
        {"places": [(0, (2,), "bfloat16")]},
    ],
)
async def test_a_manifest_that_no_subscriber_could_read_is_refused(change):
    manifest = {"tree": np.empty(0, "f4"), "places": [(0, (2,), "")], "token": 1, "size": 8}
    async with served(table_of(), ACCEPT) as (server, _), raw_client(server) as channel:
        await channel.send(("call", 0, "draft", ("p", manifest | change, None, 0, "new")))
        assert (await channel.recv())[:3] == ("error", 0, "ValueError")
        await channel.send(("call", 1, "draft", ("p", manifest, None, 0, "new")))
        await channel.send(("call", 2, "publish", ((await channel.recv())[2]["handle"],)))
        assert "only 0 of the weights' 8 bytes" in (await channel.recv())[3]
        assert server.status()["weights"] == {}


async def test_the_blocking_client_publishes_and_fills():
    def work(address):
        into = {"w": torch.zeros(100_000)}
        with BlockingReplayClient(address) as client:
            assert client.publish("policy", {"w": torch.ones(100_000)}, version=3) == 3
            assert client.latest("policy", into=into)[1] is into
            assert into["w"].sum() == 100_000
            client.publish("policy", {"w": torch.full((100_000,), 2.0)})
            with pytest.raises(ValueError, match="lacks the key 'w'"):  # noqa: PT012
                while True:
                    client.poll_latest("policy", into={})
            assert client.poll_latest("policy", into=into)[0] == 4
            assert client.poll_latest("policy", into=into) is None
            assert into["w"].sum() == 200_000

    async with ReplayServer(LOOPBACK, {}, accept_weights=True) as server:
        await asyncio.to_thread(work, server.address)
