"""Today's code against a recorded version-1 session, and against what later releases may send."""

import asyncio
import struct
from pathlib import Path

import pytest

import aionet
from tests.aionet import raw
from tests.aionet.capture import BEFORE_THE_CUT, MESSAGES, NAME, TOKEN, send_messages
from tests.aionet.pairs import LOOPBACK
from tests.aionet.raw import frame, parse_ack, parse_greeting, raw_client, raw_server, read_frame
from tests.aionet.values import assert_same
from tests.waiting import PATIENCE

CAPTURE = Path(__file__).parents[1] / "fixtures" / "wire-v1"
LATER_KEYS = {"compression": ["zstd"], "limits": {"depth": 1.5, "ids": 2**70}, "trace": None}

either_release = pytest.mark.parametrize("later_keys", [{}, LATER_KEYS], ids=["v1", "later"])


def recorded(name):
    """The bodies of the file's whole frames, and the start of a frame that was cut."""
    rest, bodies = (CAPTURE / f"{name}.bin").read_bytes(), []
    while rest and (end := 8 + struct.unpack_from("<q", rest)[0]) <= len(rest):
        bodies.append(rest[8:end])
        rest = rest[end:]
    return bodies, rest


def with_keys(body, keys):
    kind, version, own = parse_greeting(body)
    return raw.greeting(kind, keys | own, version) if keys else frame(body)


def assert_says_the_same(body, recorded_body, *, but=()):
    """A greeting may have gained keys, and nothing else."""
    *head, keys = parse_greeting(body)
    *recorded_head, recorded_keys = parse_greeting(recorded_body)
    assert head == recorded_head
    for key, value in recorded_keys.items():
        assert type(keys[key]) is type(value)
        assert keys[key] == value or key in but


@either_release
async def test_a_recorded_sender_is_understood_and_can_read_the_answers(later_keys):
    async with aionet.Receiver(LOOPBACK, senders=1, token=TOKEN) as receiver:
        for number, last in [(1, BEFORE_THE_CUT), (2, len(MESSAGES) + 1)]:
            [hello, *bodies], cut_frame = recorded(f"sender-{number}")
            [welcome, *_], _ = recorded(f"receiver-{number}")
            async with raw_client(receiver, with_keys(hello, later_keys)) as (reader, writer):
                assert_says_the_same(await read_frame(reader), welcome)
                writer.write(b"".join(map(frame, bodies)) + cut_frame)
                while (count := parse_ack(await read_frame(reader))) != last:
                    assert count < last
        got = [message async for message in receiver]
    assert {message.sender for message in got} == {NAME}
    assert_same([message.data for message in got], MESSAGES)


@either_release
async def test_a_recorded_receiver_is_understood_and_gets_the_very_same_frames(later_keys):
    async with raw_server() as (address, accept), asyncio.TaskGroup() as group:
        sending, sessions = group.create_task(send_messages(address)), set()
        for number in (1, 2):
            [hello, *bodies], _ = recorded(f"sender-{number}")
            [welcome, *acks], _ = recorded(f"receiver-{number}")
            reader, writer = await accept()
            todays_hello = await read_frame(reader)
            assert_says_the_same(todays_hello, hello, but={"session"})
            sessions.add(parse_greeting(todays_hello)[2]["session"])
            writer.write(with_keys(welcome, later_keys))
            acks = {parse_ack(ack): frame(ack) for ack in acks}
            for count, body in enumerate(bodies, parse_greeting(welcome)[2]["received"] + 1):
                assert await read_frame(reader) == body
                writer.write(acks.get(count, b""))
            writer.close()
    stats = sending.result()
    assert len(sessions) == 1
    assert (stats.messages_sent, stats.queued_messages, stats.reconnects) == (len(MESSAGES), 0, 1)


async def test_a_hello_of_another_version_gets_a_refusal_that_names_version_1():
    async with (
        aionet.Receiver(LOOPBACK, senders=1) as receiver,
        raw_client(receiver, frame(raw.HELLO + b"aionet\2\0" + b"\xff not JSON")) as (reader, _),
    ):
        kind, version, keys = parse_greeting(await read_frame(reader))
    assert (kind, version, keys["retry"]) == (raw.REFUSAL, 1, False)
    assert "client speaks version 2 of the protocol, and the server version 1" in keys["reason"]


def later_refusal(reason, *, retry):
    return raw.greeting(raw.REFUSAL, {"reason": reason, "retry": retry} | LATER_KEYS, version=2)


@pytest.mark.parametrize(
    ("answers", "error", "text"),
    [
        ([raw.welcome(version=2)], aionet.Refused, "the server version 2; upgrade"),
        (
            [later_refusal("not yet", retry=True), later_refusal("too old", retry=False)],
            aionet.Refused,
            "refused: too old",
        ),
        ([raw.welcome() + frame(b"\x09")], aionet.PeerLost, "kind 9 is not expected"),
        ([raw.welcome() + frame(raw.CLOSE + b"done")], aionet.PeerLost, ": done"),
        ([raw.welcome() + frame(raw.ABORT + b"broken")], aionet.PeerLost, ": broken"),
    ],
    ids=["welcome", "refusals", "unknown kind", "close", "abort"],
)
async def test_a_sender_reports_a_server_that_it_cannot_go_on_with(answers, error, text):
    async with raw_server() as (address, accept):
        sending = asyncio.create_task(send_messages(address))
        for answer in answers:
            reader, writer = await accept()
            await read_frame(reader)
            writer.write(answer)
        with pytest.raises(error, match=text):
            await asyncio.wait_for(sending, PATIENCE)


async def test_the_longest_hello_leaves_a_kilobyte_for_later_keys():
    async def connect(address):
        async with aionet.Sender(address, name='"' * 255, token='"' * 1024):
            pass

    async with raw_server() as (address, accept):
        connecting = asyncio.create_task(connect(address))
        reader, _ = await accept()
        assert len(await read_frame(reader)) <= 4096 - 1024
        connecting.cancel()
        await asyncio.wait([connecting])
