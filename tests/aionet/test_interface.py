"""Arguments, and the objects that users hold."""

import dataclasses
import inspect
import math
from fractions import Fraction

import numpy as np
import pytest

import aionet
from tests.aionet.pairs import LOOPBACK, pair, received


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        ("senders", 0, ValueError),
        ("senders", True, TypeError),
        ("senders", 1.5, TypeError),
        ("queue_bytes", 0, ValueError),
        ("max_message_bytes", "1", TypeError),
        ("max_message_bytes", 2**60 + 1, ValueError),
        ("peer_timeout", math.nan, ValueError),
        ("peer_timeout", 0, ValueError),
        ("peer_timeout", None, TypeError),
        ("token", "", ValueError),
        ("token", b"secret", TypeError),
        ("on_peer_lost", [], TypeError),
        ("ssl", True, TypeError),
    ],
)
def test_a_receivers_bad_option_is_named(key, value, error):
    with pytest.raises(error, match=f"{key} must be"):
        aionet.Receiver(LOOPBACK, **{"senders": 1, key: value})


@pytest.mark.parametrize(
    ("key", "value", "error", "advice"),
    [
        ("name", 3, TypeError, "such as '3'"),
        ("name", "", ValueError, "1 to 255 bytes"),
        ("connect_timeout", -1, ValueError, "positive"),
        ("connect_timeout", None, TypeError, "math.inf"),
        ("token", "secret\n", ValueError, r"\.strip\(\)"),
    ],
)
def test_a_senders_bad_option_is_named(key, value, error, advice):
    with pytest.raises(error, match=f"{key} must be .*{advice}") as raised:
        aionet.Sender("tcp://127.0.0.1:1", **{key: value})
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("timeout", "error"),
    [(-1, ValueError), (math.nan, ValueError), ("5", TypeError), (True, TypeError)],
)
async def test_a_bad_timeout_is_refused_even_when_there_is_nothing_to_wait_for(timeout, error):
    async with pair() as (sender, receiver):
        for number in range(2):
            await sender.send(number)
        await sender.flush()
        assert await received(receiver, 1) == [0]
        for call in (
            *[receiver.recv] * 2,
            lambda **options: receiver.recv_many(1, **options),
            lambda **options: receiver.recv_from("a", **options),
            receiver.wait,
            sender.flush,
        ):
            with pytest.raises(error, match=r"timeout must be .* None to wait for ever"):
                await call(timeout=timeout)
        assert (await receiver.recv(timeout=0)).data == 1


async def test_any_real_number_is_a_time_and_infinity_is_no_limit():
    async with pair(peer_timeout=math.inf, sender={"connect_timeout": math.inf}) as both:
        sender, receiver = both
        for timeout in (0, np.float32(0.001), Fraction(1, 1000)):
            with pytest.raises(TimeoutError, match="timed out after 0"):
                await receiver.recv(timeout=timeout)
        await sender.send(1)
        await sender.flush(timeout=math.inf)
        assert (await receiver.recv(timeout=math.inf)).data == 1


@pytest.mark.parametrize(("limit", "error"), [(0, ValueError), (1.0, TypeError)])
async def test_a_bad_limit_is_refused(limit, error):
    async with pair() as (_, receiver):
        with pytest.raises(error, match="limit must be"):
            await receiver.recv_many(limit)


def test_a_message_has_a_signature_and_a_repr_of_bounded_length():
    assert str(inspect.signature(aionet.Message)) == "(sender, data)"
    assert aionet.Message.__doc__.startswith("What a sender sent")
    assert repr(aionet.Message(sender="a", data={"n": 1})) == "Message(sender='a', data={'n': 1})"
    large = repr(aionet.Message("a", "x" * 100_000))
    assert large == f"Message(sender='a', data='{'x' * 999}...)"


async def test_peer_stats_show_every_counter_and_can_be_made_again_from_them():
    async with pair() as (sender, _):
        stats = sender.stats()[0]
    counters = dataclasses.asdict(stats)
    assert list(inspect.signature(aionet.PeerStats).parameters) == list(counters)
    assert aionet.PeerStats(**counters) == stats
    assert repr(stats).startswith("PeerStats(connected=True, reconnects=0, messages_sent=0, ")
