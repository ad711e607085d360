"""The real contenders run, and their checks catch planted faults. No figure is judged."""

import copy
from dataclasses import replace
from itertools import repeat
from types import SimpleNamespace

import numpy as np
import pytest

from bench.calls import batching, ours
from bench.cases import calls, messages, replay
from bench.harness import Contender, Corrupt, Program
from bench.harness.rounds import run_case
from bench.replay.operations import check_draws
from bench.replay.rows import Rows, vector_rows
from bench.transport.payloads import make_payload
from tests.bench.scripted import case

BYTES = {"kind": "bytes", "size": 64}
TRANSITION = {"kind": "transition"}
FIELDS = ["obs", "action", "reward", "next_obs", "done"]


def run_briefly(contender):
    return run_case(replace(case(contender), rounds=1, seconds=0.01)).outcomes[contender.name]


@pytest.mark.parametrize(
    "contender",
    [
        messages.contender("aionet", BYTES),
        messages.contender("aionet", TRANSITION),
        messages.contender("asyncio streams", TRANSITION),
        messages.contender("asyncio streams" + messages.FIXED_LAYOUT, TRANSITION),
        messages.contender("bare socket", BYTES),
        calls.one_call("Client", blocking=False),
        calls.one_call("BlockingClient", blocking=True),
        calls.batching("Batched", calls.OURS, "socket"),
        replay.contender(
            "rbcore", "sample", {"schema": "vector", "capacity": 2000, "batch_size": 256}
        ),
        replay.contender(
            "NumPy ring", "sample", {"schema": "awkward", "capacity": 2000, "batch_size": 256}
        ),
        replay.contender("NumPy ring", "add", {"schema": "vector", "capacity": 1000, "width": 256}),
    ],
    ids=lambda contender: contender.name,
)
@pytest.mark.long
def test_contender_that_needs_no_peer_runs_intact(contender):
    outcome = run_briefly(contender)
    assert outcome.status == "ok", f"{outcome.failure}\n{outcome.log}"


async def test_answers_that_reach_the_wrong_callers_are_corrupt_data():
    forward = batching.make_model()
    async with (
        ours.serve(lambda values: forward(values)[::-1], 2, 1e6) as (address, _),
        batching.calling_end(calls.OURS, "socket", 0, address, callers=2) as end,
    ):
        await end.call(3)
        with pytest.raises(Corrupt, match="its own call"):
            end.check()


def test_message_lost_between_two_processes_is_corrupt_data():
    params = {"library": "tests.bench.lossy_library", "payload": BYTES, "loop": "asyncio"}
    outcome = run_briefly(Contender("lossy", Program("bench.transport.stream:rate", params)))
    assert outcome.status == "corrupt data"
    assert "batch 1" in str(outcome.failure)


@pytest.mark.parametrize("kind", [BYTES, TRANSITION])
@pytest.mark.parametrize("check", ["is_intact", "is_in_order"])
def test_lost_repeated_and_swapped_messages_fail_either_check(kind, check):
    passes = getattr(make_payload(**kind), check)
    (first, second, *rest), following, _ = make_payload(**kind).batches
    assert passes([first, second, *rest], 0)
    assert not passes([second, *rest, following[0]], 0)
    assert not passes([first, first, *rest], 0)
    assert not passes([second, first, *rest], 0)
    assert not passes(following, 0)


@pytest.mark.parametrize("field", FIELDS)
def test_one_flipped_bit_in_a_dict_fails_the_full_check(field):
    payload = make_payload(**TRANSITION)
    batch = copy.deepcopy(payload.batches[0])
    batch[-1][field].view(np.uint8)[-1] ^= 1
    assert not payload.is_intact(batch, 0)


@pytest.mark.parametrize("field", FIELDS)
def test_field_taken_from_the_next_row_is_corrupt_data(field):
    rows, numbers = Rows("vector", 1_000_000), np.array([5, 999_998])
    batch = vector_rows(numbers)
    assert rows.check(batch, 2).tolist() == [5, 999_998]
    with pytest.raises(Corrupt, match="not what was added"):
        rows.check({**batch, field: vector_rows(numbers + 1)[field]}, 2)


@pytest.mark.parametrize(
    ("draw_numbers", "cause"),
    [
        (lambda random: random.integers(1000, size=255), "255 rows, not 256"),
        (lambda random: random.integers(2000, size=256), "never added"),
        (lambda random: random.integers(800, size=256), "never drawn"),
        (lambda random: np.arange(256) * 37 % 1000, "the same rows"),
    ],
)
def test_sampler_that_does_less_work_is_corrupt_data(draw_numbers, cause):
    draws = map(draw_numbers, repeat(np.random.default_rng(0)))
    buffer = SimpleNamespace(sampler=lambda size: draws.__next__, columns=vector_rows)
    with pytest.raises(Corrupt, match=cause):
        check_draws(buffer, Rows("vector", 1000), 256)
