"""Weights in pieces, in shared memory and as differences, and `into=`.

AIONET_WEIGHT_BYTES=3221225472 gives the long form, which needs about 14 GiB of memory.
"""

import asyncio
import contextlib
import errno
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from rbcore.service import ReplayClient, ReplayServer
from rbcore.service._weights import differences, thawing
from tests.proxy import CuttingProxy
from tests.rbcore.service.rig import LOOPBACK, served, table_of
from tests.rbcore.service.test_weights import polled
from tests.waiting import until

SIZE = int(os.environ.get("AIONET_WEIGHT_BYTES", 72 << 20))
COUNT = 1 << 19  # of values that take too much for one answer


def received(client):
    return client._session.visit.conversation.channel.stats().bytes_received


def files():
    """How many memory files of the size of `filled` this process has open."""
    found = set()
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:aionet" in str(path.readlink()) and path.stat().st_size == 4 * COUNT:
                found.add(path.stat().st_ino)
    return found


def filled(value):
    return {"w": np.full(COUNT, value, np.float32)}


def language_model(size, seed=None):
    """Without a seed it is all zeros. Its bits are random, and so include every kind of NaN."""

    def tensor(size, dtype):
        bits = np.zeros(size // 8, np.uint64) if seed is None else random.random_raw(size // 8)
        return torch.from_numpy(bits.view(np.int64)).view(dtype)

    random = np.random.PCG64(seed)
    embedding = tensor(size // 2, torch.bfloat16).view(-1, 64)
    layers = {f"layer.{n}": tensor(size // 16, torch.bfloat16) for n in range(7)}
    norm = tensor(size // 16, torch.float32).view(-1, 4).T
    return {"embedding": embedding, **layers, "norm": norm, "head": embedding.detach()}


def assert_same_bits(got, wanted):
    assert list(got) == list(wanted)
    for key, tensor in wanted.items():
        bits = torch.int16 if tensor.dtype == torch.bfloat16 else torch.int32
        assert got[key].dtype == tensor.dtype
        assert torch.equal(got[key].view(bits), tensor.view(bits)), key


@pytest.mark.parametrize("shared", [pytest.param(True, marks=pytest.mark.shares_memory), False])
async def test_tied_and_bfloat16_weights_arrive_bit_for_bit_through_cuts(shared):
    weights = language_model(SIZE, seed=0)
    # Through shared memory, the socket carries only some hundred bytes for each piece.
    budget = (1500, 1500) if shared else (SIZE // 8, SIZE // 8)
    async with ReplayServer(LOOPBACK, {}, accept_weights=True, shared_memory=shared) as server:
        async with (
            CuttingProxy(server.address, cuts=3, max_bytes=(budget[0], 1500)) as proxy,
            ReplayClient(proxy.address) as learner,
        ):
            assert await learner.publish("policy", weights) == 1
            assert sum(proxy.cuts) > 0
            assert SIZE < server.status()["clients"][0]["bytes_received"] < 1.2 * SIZE
        into = language_model(SIZE)
        async with (
            CuttingProxy(server.address, cuts=3, max_bytes=(600, budget[1])) as proxy,
            ReplayClient(proxy.address) as actor,
        ):
            version, got = await actor.latest("policy", into=into)
            assert sum(proxy.cuts) > 0
            assert received(actor) < (10_000 if shared else 1.2 * SIZE)
    assert (version, got is into) == (1, True)
    assert_same_bits(into, weights)


async def test_twenty_differences_in_a_row_end_equal_to_the_whole():
    size, random = 10 << 20, np.random.default_rng(0)
    weights, into = language_model(size, seed=1), language_model(size)
    async with served(table_of(), shared_memory=False) as (server, client):
        await server.publish("policy", weights)
        await client.latest("policy", into=into)
        for step in range(20):
            for _ in range(1 + 4 * (step == 7)):  # a slow subscriber skips versions
                bits = weights["embedding"].view(torch.int16).view(-1).numpy()
                bits[random.integers(len(bits), size=len(bits) // 100)] += 1
                await server.publish("policy", weights)
            before = received(client)
            await client.latest("policy", into=into)
            assert received(client) - before < size / 25
        async with ReplayClient(server.address, shared_memory=False) as newcomer:
            _, whole = await newcomer.latest("policy", tensors=True)
    assert_same_bits(into, whole)
    assert_same_bits(into, weights)


@pytest.mark.parametrize("damage", ["checksum", "frame", "length"])
async def test_a_bad_difference_is_replaced_by_the_whole(monkeypatch, caplog, damage):
    def damaged(old, new):
        packed, checksum = encode(old[:-1], new[:-1]) if damage == "length" else encode(old, new)
        return packed[: -1 if damage == "frame" else None], checksum ^ (damage == "checksum")

    encode, weights = differences.encode, filled(1)
    monkeypatch.setattr(differences, "encode", damaged)
    async with served(table_of(), shared_memory=False) as (server, client):
        for value in (2, 3):
            weights["w"][5] = value
            await server.publish("policy", weights)
            np.testing.assert_array_equal((await client.latest("policy"))[1]["w"], weights["w"])
    assert caplog.text.count("failed its checksum") == 1


async def test_weights_that_change_everywhere_or_in_size_come_whole():
    async with served(table_of(), shared_memory=False) as (server, client):
        for seed, count in enumerate([COUNT, COUNT, COUNT + 1]):
            weights = np.random.default_rng(seed).random(count)
            await server.publish("policy", weights)
            np.testing.assert_array_equal((await client.latest("policy"))[1], weights)


async def test_the_server_keeps_at_most_three_versions_for_differences():
    async with ReplayServer(LOOPBACK, {}) as server, contextlib.AsyncExitStack() as stack:
        for value in range(6):
            client = ReplayClient(server.address, shared_memory=False)
            await stack.enter_async_context(client)
            await server.publish("policy", filled(value))
            await client.latest("policy")
        held = server._weights.differences["policy"]._held.values()
        assert [each.version for each in held] == [4, 5, 6]


@pytest.mark.shares_memory
async def test_subscribers_share_two_files_in_turn_and_none_is_left():
    before, seen, into = files(), set(), filled(-1)
    async with served(table_of()) as (server, client), ReplayClient(server.address) as other:
        for value in range(6):
            await server.publish("policy", filled(value))
            await client.latest("policy", into=into)
            _, own = await other.latest("policy")
            assert set(into["w"][::999]) == set(own["w"][::999]) == {value}
            own["w"] += 1
            await until(lambda: not any(each._weight_port._loans for each in server._sessions))
            seen |= files() - before
        assert len(seen) == 2
        assert received(client) < 10_000
    assert files() <= before


@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_version_that_a_subscriber_may_still_read_is_never_overwritten(is_lost):
    async with served(table_of()) as (server, client):
        await server.publish("policy", filled(1))
        _, frozen = await client._latest("policy", None, None, None)
        if is_lost:
            [session] = server._sessions
            session.channel.abort("the test says so")
            await until(lambda: session not in server._sessions)
            del session
        for value in range(2, 6):
            await server.publish("policy", filled(value))
        assert (thawing.thaw(frozen, False)["w"] == 1).all()


@pytest.mark.parametrize(
    "name",
    ["_weights.memory.memory_file", "_server.weight_port.hand_over", "_client.download.Mailbox"],
)
async def test_without_descriptors_the_socket_carries_on(monkeypatch, name):
    def exhausted(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(f"rbcore.service.{name}", exhausted)
    async with served(table_of()) as (server, client):
        await server.publish("policy", filled(3))
        assert ((await client.latest("policy"))[1]["w"] == 3).all()


async def test_without_into_tied_leaves_are_separate():
    tied = torch.ones(COUNT)
    async with served(table_of()) as (server, client):
        await server.publish("policy", [tied, tied, tied[:2], np.empty((0, 3))])
        _, got = await client.latest("policy")
    got[0] += 1
    assert [each.sum() for each in got] == [2 * COUNT, COUNT, 2, 0]


async def test_into_fills_a_model_in_place_and_gives_plain_values_beside_it():
    def model():
        return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))

    source, target, counts = model(), model(), np.zeros((3, 2), int).T
    source(torch.randn(4, 3))
    loss = target[0](torch.ones(1, 3, requires_grad=True)).sum()
    async with served(table_of()) as (server, client):
        await server.publish("policy", (source.state_dict(), np.arange(6).reshape(2, 3), 7))
        _, got = await client.latest("policy", into=[target.state_dict(keep_vars=True), counts, 0])
    assert (got[0]["0.weight"] is target[0].weight, got[1] is counts, got[2]) == (True, True, 7)
    assert counts.tolist() == [[0, 1, 2], [3, 4, 5]]
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("rest", "text"),
    [
        ({}, "into lacks the key 'b'"),
        ({"b": [torch.zeros(2)], "c": 0}, "into has the key 'c'"),
        ({"b": []}, r"into\['b'\] must be a list or tuple of 1"),
        ({"b": [torch.zeros(3)]}, r"into\['b'\]\[0\] has shape \(3,\), but .* have \(2,\)"),
        ({"b": [np.zeros(2)]}, "has dtype float64, but the weights have float32"),
        ({"b": [torch.zeros(2).bfloat16()]}, "has dtype bfloat16"),
        ({"b": [0.0]}, "is a float, but the weights have an array"),
        ({"b": [torch.zeros(1).expand(2)]}, "read-only or broadcast"),
        ({"b": [np.frombuffer(bytes(8), "f4")]}, "read-only or broadcast"),
        ({"b": [torch.zeros(2, device="meta")]}, "not a plain, dense tensor"),
    ],
)
async def test_into_that_does_not_match_is_named_and_unchanged(rest, text):
    into = {"a": np.zeros(2), **rest, "z": np.zeros(2)}
    async with served(table_of()) as (server, client):
        await server.publish("policy", {"a": np.ones(2), "b": [torch.ones(2)], "z": np.ones(2)})
        with pytest.raises(ValueError, match=text):
            await client.latest("policy", into=into)
    assert into["a"].tolist() == into["z"].tolist() == [0, 0]


async def test_a_poll_changes_into_only_during_the_call():
    into = filled(0)
    async with served(table_of()) as (server, client):
        assert await client.poll_latest("policy", into=into) is None
        await server.publish("policy", filled(1))
        await until(lambda: client._session.subscriber._unread)
        assert not into["w"].any()
        with pytest.raises(ValueError, match="lacks the key"):
            await client.poll_latest("policy", into={})
        assert (await client.poll_latest("policy", into=into))[0] == 1
        await server.publish("policy", filled(2))
        assert (await polled(client, "policy", into=into))[0] == 2
        assert (into["w"] == 2).all()


async def test_a_filling_that_is_cancelled_or_interrupted_is_finished(monkeypatch):
    def interrupted(*copy):
        monkeypatch.setattr(thawing, "_fill", fill)
        raise KeyboardInterrupt

    async def cancel():
        filling.cancel()

    def cancelled(*copy):
        asyncio.run_coroutine_threadsafe(cancel(), loop).result(30)
        fill(*copy)

    fill, loop = thawing._fill, asyncio.get_running_loop()
    monkeypatch.setattr("rbcore.service._client.subscriber.TURN_BYTES", 0)
    async with served(table_of()) as (server, client):
        await server.publish("policy", [np.ones(2), np.ones(3)])
        into = [np.zeros(2), np.zeros(3)]
        monkeypatch.setattr(thawing, "_fill", cancelled)
        filling = asyncio.create_task(client.latest("policy", into=into))
        await asyncio.wait([filling])
        assert (filling.cancelled(), sum(map(sum, into))) == (True, 5)
        into = [np.zeros(2), np.zeros(3)]
        monkeypatch.setattr(thawing, "_fill", interrupted)
        with pytest.raises(KeyboardInterrupt):
            thawing.Filling((await client._latest("policy", None, None, None))[1], into).run()
        assert sum(map(sum, into)) == 5


@pytest.mark.parametrize("device", ["cpu", "cuda"])
async def test_into_fills_tensors_that_numpy_cannot_view_and_those_for_inference(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    weights = [
        torch.tensor([1 + 2j], device=device).conj(),
        torch.ones(2, device=device).bfloat16(),
    ]
    with torch.inference_mode():
        into = [torch.zeros_like(weights[0]).conj(), torch.zeros_like(weights[1])]
    async with served(table_of()) as (server, client):
        await server.publish("policy", weights)
        await client.latest("policy", into=into)
    assert [each.tolist() for each in into] == [[1 - 2j], [1, 1]]
