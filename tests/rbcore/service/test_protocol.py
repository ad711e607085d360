"""Today's client and server against a recording of version 1, and against later releases."""

import asyncio
import contextlib
import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest

import aionet
from aionet._settings import ChannelSettings
from rbcore.service import ReplayClient, ReplayServer, RolloutQueue
from rbcore.service._protocol import SERVICE
from rbcore.service._server.session import (
    CHANGE_OPERATIONS,
    DRAW_OPERATIONS,
    PORT_OPERATIONS,
    SESSION_OPERATIONS,
    WEIGHT_OPERATIONS,
)
from rbcore.service._table.draws import DRAWS
from tests.aionet.channels import ScriptedListener
from tests.rbcore.service import capture
from tests.rbcore.service.capture import CLIENT, FIRST_ID, SERVER
from tests.rbcore.service.rig import LOOPBACK, raw_client, served, table_of

ROOT = Path(__file__).parents[3]
LINES = (ROOT / "tests/fixtures/service-v1.capture").read_text().splitlines()
FRAMES = [(line[0], bytes.fromhex(line[2:])) for line in LINES]
MESSAGE, ACK = b"\x01", b"\x02"
GREETING_PREFIX = 17  # the size, the kind, "aionet" and the version

# Only the types of these are fixed: they are measurements, or text for people.
UNSTEADY = {"address", "limiter", "uptime_seconds", "memory_bytes", "queued_bytes", "session"}
UNSTEADY |= {"inserts_per_second", "samples_per_second", "bytes_received", "bytes_sent"}


def recorded(side):
    return [frame for sender, frame in FRAMES if sender == side and frame[8:9] != ACK]


async def play(side, reader, writer):
    """Send one side's recorded frames, each in its turn, and return the other side's."""
    heard = []
    for sender, frame in FRAMES:
        if sender == side:
            writer.write(frame)
        elif frame[8:9] != ACK:
            while (answer := await capture.read_frame(reader))[8:9] == ACK:
                pass
            heard.append(answer)
    return heard


async def decode(frames):
    """One side's greeting and messages. A `Receiver` reads those as it would a `Sender`'s."""
    first = recorded(CLIENT)[0]
    hello = json.loads(first[GREETING_PREFIX:]) | {"service": "stream"}
    hello = first[8:GREETING_PREFIX] + json.dumps(hello).encode()
    messages = [frame for frame in frames if frame[8:9] == MESSAGE]
    async with (
        aionet.Receiver(LOOPBACK, senders=1) as receiver,
        capture.connected(receiver.address) as (reader, writer),
    ):
        writer.write(struct.pack("<q", len(hello)) + hello)
        await capture.read_frame(reader)
        writer.writelines(messages)
        decoded = [(await receiver.recv()).data for _ in messages]
        writer.writelines(recorded(CLIENT)[-2:])  # end-of-stream, and bye
        assert [message async for message in receiver] == []
    return [json.loads(frames[0][GREETING_PREFIX:]), *decoded]


def assert_covers(today, then):
    """Require the same data, except that dicts may have gained keys."""
    assert type(today) is type(then)
    if isinstance(then, dict):
        for key, value in then.items():
            assert type(today[key]) is type(value), key
            if key not in UNSTEADY:
                assert_covers(today[key], value)
    elif isinstance(then, list | tuple):
        assert len(today) == len(then), (today, then)
        for pair in zip(today, then, strict=True):
            assert_covers(*pair)
    elif isinstance(then, np.ndarray):
        np.testing.assert_array_equal(today, then, strict=True)
    else:
        assert today == then


def without_prose(message):
    match message:
        case ("error", number, kind, str()):
            return "error", number, kind
        case ("result", number, str()):
            return "result", number
    return message


async def assert_as_recorded(side, frames):
    today, then = [list(map(without_prose, await decode(f))) for f in (frames, recorded(side))]
    assert_covers(today, then)


async def test_todays_server_stores_and_answers_a_recorded_client_as_version_1_did():
    async with capture.serving() as (server, tables), capture.connected(server.address) as both:
        heard = await play(CLIENT, *both)
    await assert_as_recorded(SERVER, heard)
    rows = await tables["rows"].get(FIRST_ID + np.array([0, 2, 3, 4]))
    assert (len(tables["rows"]), rows["n"].tolist()) == (4, [70, 2, 3, 4])
    assert rows["obs"]["pixels"].tolist() == [[[n, 255]] for n in (0, 2, 3, 4)]
    assert rows["obs"]["speed"].tolist() == [0, 1, 1.5, 2]
    assert set((await tables["rows"].sample(50))["n"]) == {3}
    assert (len(tables["steps"]), tables["steps"].rows_inserted) == (0, 4)


async def test_todays_client_asks_and_understands_a_recorded_server_as_version_1_did():
    heard = []

    async def answer(reader, writer):
        heard.extend(await play(SERVER, reader, writer))

    async with capture.listening(answer) as address:
        await capture.converse(address)
    await assert_as_recorded(CLIENT, heard)


async def test_the_recording_has_every_operation_and_the_manual_describes_each():
    calls = {m[2] for m in (await decode(recorded(CLIENT)))[1:] if m[0] == "call"}
    served = {*PORT_OPERATIONS, *CHANGE_OPERATIONS, *DRAWS, *DRAW_OPERATIONS, *SESSION_OPERATIONS}
    later = {"join", "draw", "take", "ack", "release", "release_all", "settle", "recall", "refund"}
    served |= WEIGHT_OPERATIONS
    later |= {"weights", "piece", "share", "drop", "draft", "upload", "publish"}
    later |= {
        "ids",
        "priorities",
        "as_added",
        "reserve",
        "ticket",
        "offer",
        "await_offer",
        "version",
    }
    assert served - calls == later
    page = (ROOT / "docs/reference/service-protocol.md").read_text()
    assert served <= set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE))


async def test_the_manual_lists_every_key_of_the_status(tmp_path):
    table = RolloutQueue(8, schema={"n": "int8"})
    async with served(table, {"snapshot_dir": tmp_path, "journal": True}) as (_, client):
        status = await client.status()
    parts = [status, status["tables"]["t"], status["clients"][0]]
    parts += [status["snapshots"], status["journal"]]
    section = (
        (ROOT / "docs/reference/server.md").read_text().split("## Status")[1].split("\n## ")[0]
    )
    cells = re.findall(r"^\|[^|]*\|([^|]*)\|", section, re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", "".join(cells))) == sorted(k for p in parts for k in p)


@contextlib.asynccontextmanager
async def imitation(service=SERVICE):
    """A listener, and a queue of its sessions for the test to answer."""
    channels = asyncio.Queue()
    listener = ScriptedListener(
        LOOPBACK, ChannelSettings(), service=service, on_channel=channels.put_nowait
    )
    await listener.open()
    try:
        yield listener.address, channels
    finally:
        await listener.close()


async def test_server_of_another_version_is_refused_with_both_numbers():
    async with imitation("replay/2") as (address, _):
        with pytest.raises(aionet.Refused, match="serves 'replay/2', not 'replay/1'"):
            await ReplayClient(address).__aenter__()


async def test_client_takes_a_later_servers_new_reports_keys_and_errors():
    async with imitation() as (address, channels), ReplayClient(address) as client:
        channel = await channels.get()
        calls = asyncio.gather(client.status(), client.size("t"), return_exceptions=True)
        numbers = {call[2]: call[1] for call in [await channel.recv(), await channel.recv()]}
        await channel.send(("forecast", "t", 5))
        await channel.send(("result", numbers["status"], {"tables": {}, "shards": 2}))
        await channel.send(("error", numbers["size"], "ShardError", "it has moved"))
        status, error = await calls
    assert status == {"tables": {}, "shards": 2}
    assert (type(error), str(error)) == (aionet.Error, "it has moved")


async def test_server_refuses_a_later_clients_new_operation_and_goes_on():
    async with ReplayServer(LOOPBACK, {"t": table_of()}) as server, raw_client(server) as channel:
        await channel.send(("call", 0, "shuffle", ("t", {"any": [1.5]})))
        await channel.send(("call", 1, "size", ("t",)))
        *error, text = await channel.recv()
        assert error == ["error", 0, "ValueError"]
        assert "no operation 'shuffle'. Upgrade the server" in text
        assert await channel.recv() == ("result", 1, 0)
