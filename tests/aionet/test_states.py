"""The table of a channel's states, and real channels walking through it."""

import asyncio

import pytest

import aionet
from aionet._channels.channel import Channel
from aionet._channels.states import LIVE, REPORTED, TRANSITIONS, ChannelEvent, ChannelState
from tests.aionet import raw
from tests.waiting import until


def reachable(start):
    found, frontier = set(), [start]
    while frontier:
        new = set(TRANSITIONS[frontier.pop()].values()) - found
        found |= new
        frontier += new
    return found


def test_every_state_is_reached_and_every_event_is_used():
    assert reachable(ChannelState.DISCONNECTED) == set(TRANSITIONS) == set(ChannelState)
    assert {event for row in TRANSITIONS.values() for event in row} == set(ChannelEvent)


@pytest.mark.parametrize("state", LIVE)
def test_a_live_channel_can_always_be_closed_or_lost(state):
    assert TRANSITIONS[state][ChannelEvent.CLOSED] is ChannelState.CLOSED
    assert TRANSITIONS[state][ChannelEvent.PEER_LOST] is ChannelState.PEER_LOST


@pytest.mark.parametrize("state", [state for state in ChannelState if state not in LIVE])
def test_an_ending_is_final_but_for_being_reported(state):
    assert set(TRANSITIONS[state]) <= {ChannelEvent.REPORTED}
    assert reachable(state) <= set(REPORTED)


@pytest.fixture
def walk(monkeypatch):
    """The names of the states that the test's one channel passes through."""
    states, handle = ["DISCONNECTED"], Channel.handle

    def recording(channel, event):
        handle(channel, event)
        if channel.state.name != states[-1]:
            states.append(channel.state.name)

    monkeypatch.setattr(Channel, "handle", recording)
    return states


async def welcome(accept):
    reader, writer = await accept()
    await raw.read_frame(reader)
    writer.write(raw.welcome())
    return writer


async def test_a_sender_walks_through_a_cut_and_a_failed_greeting(walk):
    async with raw.raw_server() as (address, accept):
        sender = aionet.Sender(address)
        writer, _ = await asyncio.gather(welcome(accept), sender.__aenter__())
        writer.close()
        (await accept())[1].close()
        await welcome(accept)
        await until(lambda: sender.stats()[0].reconnects)
        await sender.__aexit__(KeyboardInterrupt, KeyboardInterrupt(), None)
    attempt = ["DISCONNECTED", "GREETING"]
    assert walk == [*attempt, "CONNECTED", *attempt, *attempt, "CONNECTED", "CLOSED"]


@pytest.mark.parametrize(
    ("farewell", "unconfirmed", "ending"),
    [(raw.CLOSE, 0, "PEER_LEFT"), (raw.CLOSE, 1, "PEER_LOST"), (raw.ABORT, 0, "PEER_LOST")],
)
async def test_only_a_peer_that_closes_with_every_message_has_left(
    walk, farewell, unconfirmed, ending
):
    async with raw.raw_server() as (address, accept):
        sender = aionet.Sender(address)
        writer, _ = await asyncio.gather(welcome(accept), sender.__aenter__())
        for number in range(unconfirmed):
            await sender.send(number)
        writer.write(raw.frame(farewell + b"goodbye"))
        await until(lambda: not sender.stats()[0].connected)
        if ending == "PEER_LEFT":
            await sender.__aexit__(None, None, None)
        else:
            with pytest.raises(aionet.PeerLost, match="goodbye"):
                await sender.__aexit__(None, None, None)
    assert walk == ["DISCONNECTED", "GREETING", "CONNECTED", ending, f"{ending}_REPORTED"]
