"""Today's `Server` and `Client` against a recorded session of version 1 of the calls protocol.

`python -m tests.aionet.test_calls_compatibility FOLDER` records one. The files of version 1 stand
for peers that are already installed: never record them again, and never change `make_calls`.
"""

import asyncio
import sys
from pathlib import Path

import numpy as np
import pytest

import aionet
from tests.aionet import raw, wire
from tests.aionet.calling import Held, echo
from tests.aionet.pairs import LOOPBACK
from tests.aionet.test_compatibility import assert_says_the_same, recorded
from tests.aionet.values import assert_same

VALUE = {"obs": np.arange(4, dtype=np.float32), "step": 7}


def make_server():
    def fail(text):
        raise ValueError(text)

    # The wait lets the withdrawn call before it be answered first.
    doubled = aionet.Batched(lambda values: [2 * value for value in values], max_wait=0.1)
    return aionet.Server(LOOPBACK, {"echo": echo, "fail": fail, "held": Held(), "double": doubled})


async def make_calls(address):
    async with aionet.Client(address, name="actor") as client:
        assert_same(await client.call("echo", VALUE), VALUE)
        with pytest.raises(aionet.RemoteError, match=r"^ValueError: no good$"):
            await client.call("fail", "no good")
        with pytest.raises(TimeoutError):
            await client.call("held", timeout=0.01)
        assert await client.call("double", 21) == 42


def recorded_side(side):
    """Its greeting, and its numbered frames."""
    [greeting, *bodies], _ = recorded(f"../calls-v1/{side}")
    return greeting, [body for body in bodies if body[:1] in (raw.MESSAGE, raw.END)]


def values(bodies):
    return wire.decode(b"".join(map(raw.frame, bodies)))


async def next_numbered(reader):
    while (body := await raw.read_frame(reader))[:1] == raw.ACK:
        pass
    return body


def test_the_recording_holds_the_messages_that_the_manual_describes():
    assert_same(
        values(recorded_side("client")[1]),
        [
            ("call", 0, "echo", (VALUE,)),
            ("call", 1, "fail", ("no good",)),
            ("call", 2, "held", (None,)),
            ("withdraw", 2),
            ("call", 3, "double", (21,)),
        ],
    )
    assert_same(
        values(recorded_side("server")[1]),
        [
            ("result", 0, VALUE),
            ("error", 1, "ValueError", "no good"),
            ("result", 2, None),
            ("result", 3, 42),
        ],
    )


async def test_a_recorded_client_gets_the_very_same_answers():
    (hello, calls), (welcome, answers) = recorded_side("client"), recorded_side("server")
    async with (
        make_server() as server,
        raw.raw_client(server, raw.frame(hello)) as (reader, writer),
    ):
        assert_says_the_same(await raw.read_frame(reader), welcome)
        for said, answer in zip(
            [calls[:1], calls[1:2], calls[2:4], calls[4:5]], answers, strict=True
        ):
            writer.write(b"".join(map(raw.frame, said)))
            assert await next_numbered(reader) == answer


@pytest.mark.parametrize("news", [[], [("news", 1)]], ids=["v1", "later"])
async def test_a_recorded_server_gets_the_very_same_calls(news):
    (hello, calls), (welcome, answers) = recorded_side("client"), recorded_side("server")
    async with raw.raw_server() as (address, accept), asyncio.TaskGroup() as group:
        group.create_task(make_calls(address))
        reader, writer = await accept()
        assert_says_the_same(await raw.read_frame(reader), hello, but={"session"})
        # The news takes layout slot 0, which the first answer defines again.
        writer.write(raw.frame(welcome) + wire.encode(*news))
        for call, answer in zip(calls, [*answers[:2], None, *answers[2:], None], strict=True):
            assert await next_numbered(reader) == call
            writer.write(raw.frame(answer) if answer else b"")
        writer.write(raw.frame(raw.ACK + len(calls).to_bytes(8, "little")))
        assert await next_numbered(reader) == raw.BYE


async def test_a_client_of_another_version_is_told_to_upgrade():
    async with (
        make_server() as server,
        raw.raw_client(server, raw.hello(service="calls/2")) as (reader, _),
    ):
        kind, _, keys = raw.parse_greeting(await raw.read_frame(reader))
    assert kind == raw.REFUSAL
    assert "serves 'calls/1', not 'calls/2'; upgrade" in keys["reason"]


async def record(folder):
    async def relay(side, reader, writer):
        with (folder / f"{side}.bin").open("wb") as file:
            while data := await reader.read(1 << 16):
                file.write(data)
                writer.write(data)

    folder.mkdir()
    async with (
        make_server() as server,
        raw.raw_server() as (address, accept),
        raw.raw_client(server, b"") as (from_server, to_server),
        asyncio.TaskGroup() as group,
    ):
        group.create_task(make_calls(address))
        from_client, to_client = await accept()
        group.create_task(relay("client", from_client, to_server))
        group.create_task(relay("server", from_server, to_client))


if __name__ == "__main__":
    asyncio.run(record(Path(sys.argv[1])))
