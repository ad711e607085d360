import asyncio

import numpy as np
import pytest
import torch

from rbcore.service import ReplayClient
from tests.rbcore.service.rig import served, table_of
from tests.waiting import until


async def test_latest_waits_for_the_first_version_and_then_for_newer_ones():
    async with served(table_of()) as (server, client):
        first = asyncio.create_task(client.latest("policy"))
        await client.size("t")
        assert await server.publish("policy", {"w": 1}) == 1
        assert await first == (1, {"w": 1})
        assert await client.latest("policy") == (1, {"w": 1})
        with pytest.raises(TimeoutError, match="published 'policy' at version 1"):
            await client.latest("policy", newer_than=1, timeout=0)
        second = asyncio.create_task(client.latest("policy", newer_than=1))
        await server.publish("critic", 0)
        await server.publish("policy", {"w": 2})
        assert await second == (2, {"w": 2})


async def test_slow_actor_gets_the_newest_version_and_no_backlog():
    async with served(table_of()) as (server, client):
        for n in range(1, 51):
            await server.publish("policy", n)
        assert await client.latest("policy", newer_than=1) == (50, 50)


async def polled(client, name, **options):
    while (news := await client.poll_latest(name, **options)) is None:
        pass  # polling alone must let the client work
    return news


async def test_poll_gives_each_new_version_once():
    async with served(table_of()) as (server, client):
        assert await client.poll_latest("policy") is None
        for version in (1, 2):
            await server.publish("policy", version)
            assert await polled(client, "policy") == (version, version)
            assert await client.poll_latest("policy") is None
        await server.publish("critic", np.ones(2))
        assert torch.is_tensor((await polled(client, "critic", tensors=True))[1])
    with pytest.raises(RuntimeError, match="async with"):
        await client.poll_latest("policy")


async def test_poll_of_a_misspelt_name_warns_once_and_keeps_listening(monkeypatch, caplog):
    monkeypatch.setattr("rbcore.service._client.subscriber.UNPUBLISHED_SECONDS", 0)
    async with served(table_of()) as (server, client):
        await server.publish("policy", 1)
        assert await client.poll_latest("polcy") is None
        await until(lambda: "has published 'policy'" in caplog.text)
        await server.publish("polcy", 2)
        assert await polled(client, "polcy") == (1, 2)
    assert caplog.text.count("found no weights") == 1


async def test_publish_copies_and_each_actor_owns_what_it_gets():
    weights = {"large": np.zeros(100_000), "layers": [torch.zeros(3), (np.zeros(2), "relu")]}
    async with served(table_of()) as (server, client), ReplayClient(server.address) as other:
        await server.publish("policy", weights)
        weights["large"] += 1
        weights["layers"][0] += 1
        for actor in (client, other, client):
            _, got = await actor.latest("policy")
            assert not got["large"].any()
            assert type(got["layers"][0]) is np.ndarray
            assert not got["layers"][0].any()
            assert got["layers"][1][1] == "relu"
            got["large"] += 1


async def test_state_dict_loads_into_another_model():
    def model():
        return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))

    source, target = model(), model()
    async with served(table_of()) as (server, client):
        await server.publish("policy", source.state_dict())
        _, weights = await client.latest("policy", tensors=True)
    target.load_state_dict(weights)
    assert torch.equal(target[0].weight, source[0].weight)


async def test_bfloat16_keeps_its_values_as_numpy_and_its_dtype_as_a_tensor():
    tensor = torch.tensor([1.5, -3e20, 0.1], dtype=torch.bfloat16)
    async with served(table_of()) as (server, client):
        await server.publish("policy", [np.int16([1]), tensor, tensor[0]])
        _, arrays = await client.latest("policy")
        _, tensors = await client.latest("policy", tensors=True)
    assert [array.dtype for array in arrays] == [np.int16, np.float32, np.float32]
    assert arrays[1].tolist() == tensor.tolist()
    assert arrays[2] == 1.5
    assert tensors[1].dtype == torch.bfloat16
    assert torch.equal(tensors[1], tensor)


async def test_unsendable_weights_fail_the_publisher_and_keep_the_old_version():
    async with served(table_of(), {"max_message_bytes": 10_000}) as (server, client):
        await server.publish("policy", 1)
        with pytest.raises(TypeError, match="'model'"):
            await server.publish("policy", {"model": object()})
        with pytest.raises(ValueError, match="max_message_bytes"):
            await server.publish("policy", np.zeros(10_000))
        assert await client.latest("policy") == (1, 1)
