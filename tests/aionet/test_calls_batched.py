"""`Batched`: what a batch holds, when it runs, and whom its failure or cancelling reaches."""

import asyncio
import random

import numpy as np
import pytest
import torch

import aionet
from tests.aionet.calling import Held, cancel, outcomes, served, settle, start
from tests.aionet.pairs import events
from tests.aionet.values import assert_same
from tests.waiting import until

NEVER = 1e6


def recording(batches):
    def handler(values):
        batches.append(list(values))
        return values

    return handler


async def test_a_full_batch_runs_at_once_with_the_values_of_all_clients():
    batches = []
    handlers = {"act": aionet.Batched(recording(batches), max_size=4, max_wait=NEVER)}
    async with served(handlers) as (server, first), aionet.Client(server.address) as second:
        calls = start(first, "act", "abc")
        await settle(first)
        assert batches == []
        assert await asyncio.gather(*calls, second.call("act", "d")) == list("abcd")
    assert [sorted(batch) for batch in batches] == [list("abcd")]


async def test_a_short_batch_runs_after_max_wait_and_not_before():
    clock = asyncio.get_running_loop().time
    async with served({"act": aionet.Batched(lambda _: [clock()], max_wait=0.05)}) as (_, client):
        for _ in range(2):
            began = clock()
            assert await client.call("act") - began > 0.049


async def test_one_batch_runs_at_a_time_and_a_flood_leaves_room_in_the_next():
    held = Held()
    handlers = {"act": aionet.Batched(held, max_size=4, max_wait=NEVER)}
    async with served(handlers) as (server, flood), aionet.Client(server.address) as quiet:
        calls = start(flood, "act", range(99))
        await settle(flood)
        calls += start(quiet, "act", ["quiet"])
        await settle(quiet)
        assert held.started == [[0, 1, 2, 3]]
        held.release()
        assert await asyncio.gather(*calls) == [*range(99), "quiet"]
    assert "quiet" in held.started[1]
    assert {len(batch) for batch in held.started} == {4}


@pytest.mark.parametrize("stack", [tuple, np.stack, lambda rows: torch.tensor(np.stack(rows))])
async def test_a_tuple_an_array_or_a_tensor_gives_each_call_its_row(stack):
    rows = [np.full(3, number) for number in range(4)]
    async with served({"act": aionet.Batched(stack, max_size=4, max_wait=NEVER)}) as (_, client):
        assert_same(await asyncio.gather(*start(client, "act", rows)), list(stack(rows)))


@pytest.mark.parametrize("is_coroutine", [False, True])
@pytest.mark.parametrize(
    ("wrong", "text"),
    [
        (lambda values: 1 / 0, "ZeroDivisionError"),
        (lambda values: values[1:], "2 results for 3 values"),
        (lambda values: values * 2, "6 results for 3 values"),
        (lambda values: values.clear() or values, "0 results for 3 values"),
        (lambda values: None, "must return a list, not a NoneType"),
        (lambda values: "abc", "must return a list, not a str"),
        (lambda values: dict.fromkeys(values), "must return a list, not a dict"),
        (lambda values: np.array(3), "must return a list, not a 0-d ndarray"),
    ],
)
async def test_a_bad_batch_fails_its_own_calls_and_the_server_goes_on(
    wrong, text, is_coroutine, caplog
):
    def act(values):
        return wrong(values) if "bad" in values else values

    async def act_later(values):
        return act(values)

    batched = aionet.Batched(act_later if is_coroutine else act, max_size=3, max_wait=NEVER)
    async with served({"act": batched}) as (_, client):
        got = await outcomes(start(client, "act", [0, 1, 2, 3, "bad", 5, 6, 7, 8]))
    assert got[:3] + got[6:] == [0, 1, 2, 6, 7, 8]
    for error in got[3:6]:
        assert isinstance(error, aionet.RemoteError)
        assert text in str(error)
    assert len(events(caplog, "a call failed")) == 1


async def test_one_result_that_cannot_be_sent_spares_the_rest_of_its_batch():
    batched = aionet.Batched(lambda _: [0, object(), 2], max_size=3, max_wait=NEVER)
    async with served({"act": batched}) as (_, client):
        first, error, last = await outcomes(start(client, "act", range(3)))
    assert (first, type(error), last) == (0, aionet.RemoteError, 2)


async def test_calls_that_are_given_up_while_they_gather_never_reach_the_handler():
    batches = []
    handlers = {"act": aionet.Batched(recording(batches), max_size=3, max_wait=NEVER)}
    async with served(handlers) as (server, client):
        kept, cancelled = start(client, "act", ["kept", "cancelled"])
        await settle(client)
        await cancel(cancelled)
        with pytest.raises(TimeoutError):
            await client.call("act", "timed out", timeout=0.01)
        await settle(client)
        async with aionet.Client(server.address) as leaving:
            abandoned = start(leaving, "act", ["left"])
            await settle(leaving)
        await outcomes(abandoned)
        await settle(client)
        await asyncio.gather(kept, *start(client, "act", [1, 2]))
    assert batches == [["kept", 1, 2]]


async def test_a_running_batch_is_cancelled_only_when_it_serves_nobody():
    held = Held()
    async with served({"act": aionet.Batched(held, max_size=2, max_wait=NEVER)}) as (_, client):
        a, b, c, d = start(client, "act", "abcd")
        await held.has_started()
        await cancel(a)
        await settle(client)
        assert held.cancelled == []
        await cancel(b)
        await held.has_started(2)
        await cancel(c)
        await settle(client)
        held.release()
        assert await d == "d"
    assert held.cancelled == [["a", "b"]]


async def test_two_servers_may_share_a_batched_without_sharing_batches():
    batches = []
    handlers = {"act": aionet.Batched(recording(batches), max_size=2, max_wait=NEVER)}
    async with served(handlers) as (_, first), served(handlers) as (_, second):
        calls = start(first, "act", "a") + start(second, "act", "x")
        await asyncio.gather(settle(first), settle(second))
        await asyncio.gather(*calls, first.call("act", "b"), second.call("act", "y"))
    assert sorted(batches) == [["a", "b"], ["x", "y"]]


@pytest.mark.parametrize("seed", range(3))
async def test_under_random_cancelling_no_value_runs_twice_or_gets_anothers_result(seed):
    rng, batches = random.Random(seed), []

    async def act(values):
        batches.append(values)
        for _ in range(rng.randrange(4)):
            await asyncio.sleep(0)
        return values

    handlers = {"act": aionet.Batched(act, max_size=5, max_wait=0.001)}
    async with served(handlers) as (server, first), aionet.Client(server.address) as second:
        calls = []
        for number in range(1000):
            calls += start(rng.choice([first, second]), "act", [number])
            if rng.random() < 0.4:
                rng.choice(calls[-8:]).cancel()
            if rng.random() < 0.5:
                await asyncio.sleep(0)
        await until(lambda: all(call.done() for call in calls))
    ran = [value for batch in batches for value in batch]
    answered = {number: call.result() for number, call in enumerate(calls) if not call.cancelled()}
    assert 500 < len(answered) < 900
    assert list(answered) == list(answered.values())
    assert len(ran) == len(set(ran))
    assert {len(batch) for batch in batches} <= {1, 2, 3, 4, 5}
