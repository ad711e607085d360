"""Peers that break the protocol, written from docs/reference/wire-protocol.md with no aionet."""

import asyncio
import contextlib
import logging
import socket
import struct
import time
import tracemalloc

import pytest

import aionet
from tests.aionet.pairs import LOOPBACK, events, pair, received, within
from tests.aionet.raw import (
    BYE,
    END,
    HELLO,
    REFUSAL,
    frame,
    greeting,
    hello,
    host_and_port,
    parse_greeting,
    raw_client,
    raw_server,
    read_frame,
    until_closed,
)
from tests.waiting import PATIENCE, until

NONE, BYTES, LIST, DICT, ARRAY = b"\0", b"\7", b"\12", b"\14", b"\15"


def message(layout, values=b"", bulk=0, slot=255):
    head = struct.pack("<BBIq", 1, slot, len(layout), bulk) + layout + values
    return struct.pack("<q", len(head) + bulk) + head


def array(dtype, *shape):
    return ARRAY + struct.pack(
        f"<H{len(dtype)}sBB{len(shape)}q", len(dtype), dtype, 0, len(shape), *shape
    )


async def test_a_client_written_from_the_specification_is_understood():
    row = DICT + struct.pack("<I", 1) + b"\11\3obs" + array(b"<i2", 2)
    stream = message(row, b"\1\0\2\0", slot=0) + message(b"", b"\3\0\4\0", slot=0)
    async with (
        aionet.Receiver(LOOPBACK, senders=1) as receiver,
        raw_client(receiver, hello() + stream + frame(b"") + frame(b"\6")) as (reader, _),
    ):
        assert [each.data["obs"].tolist() async for each in receiver] == [[1, 2], [3, 4]]
        answer = await reader.read()
    assert answer[8:17] == b"\4aionet\1\0"
    assert answer.endswith(frame(b"\2" + struct.pack("<q", 3)))


def keyed_by(*dtypes):
    pairs = b"".join(b"\16" + struct.pack("<H", len(dtype)) + dtype + NONE for dtype in dtypes)
    return message(DICT + struct.pack("<I", len(dtypes)) + pairs, bytes(8 * len(dtypes)))


TITLED = b'{"names":["a"],"formats":["|u1"],"offsets":[0],"titles":[1],"itemsize":1}'
BAD_FRAMES = {
    "zero time unit": (keyed_by(b"<m8[0s]", b"<m8[s]"), "not a plain NumPy dtype"),
    "keys that cannot be compared": (keyed_by(b"<M8[Y]", b"<M8[as]"), "cannot be decoded"),
    "string scalar": (keyed_by(b">U2"), "NumPy string"),
    "title": (message(array(TITLED, 1), b"1"), "not a plain NumPy dtype"),
    "negative size": (struct.pack("<q", -1), "impossible size -1"),
    "oversized": (struct.pack("<q", 1 << 40), "max_message_bytes is 1073741824"),
    "short message": (frame(b"\1"), "impossible size 1"),
    "shape too large": (message(array(b"<f8", 1 << 26), b"1234"), "disagree"),
    "shape too small": (message(array(b"|u1", 2), b"123"), "disagree"),
    "bulk too large": (message(array(b"|u1", 1 << 29), bulk=(1 << 29) + 1), "disagree"),
    "bytes too long": (message(BYTES, struct.pack("<q", 1 << 29)), "disagree"),
    "shape overflows": (message(array(b"<f8", 1 << 40, 1 << 40)), "impossible length"),
    "negative shape": (message(array(b"<f8", -1)), "impossible length -1"),
    "object dtype": (message(array(b"|O8", 1), bytes(8)), "not a plain NumPy dtype"),
    "deep nesting": (message((LIST + struct.pack("<I", 1)) * 65 + NONE), "nested more than 64"),
    "long list": (message(LIST + struct.pack("<I", 2**32 - 1)), "cut short"),
    "list as key": (message(DICT + struct.pack("<I", 1) + LIST + bytes(4) + NONE), "dict key"),
    "empty slot": (message(b"", slot=9), "slot 9"),
    "unknown tag": (message(b"\x63"), "unknown type tag 99"),
    "unknown kind": (frame(b"\x63"), "kind 99"),
    "false ack": (frame(b"\2" + struct.pack("<q", 5)), "acknowledged 5"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_FRAMES.values(), ids=list(BAD_FRAMES))
async def test_a_bad_frame_loses_only_its_peer_and_allocates_little(data, cause):
    async with (
        aionet.Receiver(LOOPBACK, senders=2, queue_bytes=1 << 30) as receiver,
        aionet.Sender(receiver.address, name="good") as good,
    ):
        tracemalloc.start()
        try:
            async with raw_client(receiver, hello() + message(NONE) + data) as (reader, _):
                await until_closed(reader)
            assert tracemalloc.get_traced_memory()[1] < 4 << 20
        finally:
            tracemalloc.stop()
        assert await received(receiver, 1) == [None]
        with pytest.raises(aionet.PeerLost, match=f"lost raw: .*{cause}"):
            await receiver.recv(timeout=PATIENCE)
        await good.send(1)
        assert await received(receiver, 1) == [1]
        assert good.stats()[0].reconnects == 0


BAD_GREETINGS = {
    "http": (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "HTTP"),
    "tls": (b"\x16\3\1\2\0\1\0\1", "pass ssl="),
    "large": (struct.pack("<q", 1 << 20), "a handshake has 1 to 4096"),
    "version": (hello(version=2), "version 2"),
    "token": (hello(token="guess"), "the server has none"),
    "service": (hello(service="replay/1"), "serves 'stream', not 'replay/1'; a Sender needs"),
    "service's version": (hello(service="stream/2"), "not 'stream/2'; upgrade the older aionet"),
    "name": (hello(name="\x1b[2J"), "printable"),
    "types": (hello(received="1"), "bad 'received'"),
    "keys": (greeting(HELLO, {"service": "stream"}), "the required keys"),
    "json": (frame(b"\3aionet\1\0" + b"[" * 4000), "not JSON"),
    "dgl": (frame(bytes(44)), "protocol='dgl'"),
    "silent": (b"", "no handshake within 0.3 s"),
    "half": (hello()[:20], "no handshake within 0.3 s"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_GREETINGS.values(), ids=list(BAD_GREETINGS))
async def test_a_bad_greeting_is_logged_with_its_origin_and_takes_no_senders_place(
    data, cause, caplog
):
    peer_timeout = 0.3 if "0.3 s" in cause else PATIENCE
    async with aionet.Receiver(LOOPBACK, senders=1, peer_timeout=peer_timeout) as receiver:
        async with raw_client(receiver, data) as (reader, _):
            await until_closed(reader)
        [refusal] = events(caplog, "refused")
        assert cause in refusal["cause"]
        assert refusal["peer"].startswith("tcp://127.0.0.1:")
        async with aionet.Sender(receiver.address) as sender:
            await sender.send(1)
        assert [each.data async for each in receiver] == [1]


async def test_a_time_out_in_mid_message_loses_nothing():
    whole = message(BYTES, struct.pack("<q", 5) + b"hello")
    async with (
        aionet.Receiver(LOOPBACK, senders=1) as receiver,
        raw_client(receiver, hello() + whole[:-2]) as (_, writer),
    ):
        await receiver.wait()
        with pytest.raises(TimeoutError):
            await receiver.recv(timeout=0.05)
        writer.write(whole[-2:])
        assert await received(receiver, 1) == [b"hello"]


async def test_silent_connections_cannot_lock_a_sender_out(monkeypatch):
    monkeypatch.setattr("aionet._channels.listener._MAX_HANDSHAKES", 4)
    monkeypatch.setattr("aionet._channels.listener._HANDSHAKE_SECONDS", 2 * PATIENCE)
    async with (
        aionet.Receiver(LOOPBACK, senders=1, peer_timeout=2 * PATIENCE) as receiver,
        contextlib.AsyncExitStack() as stack,
    ):
        silent = [await stack.enter_async_context(raw_client(receiver, b"")) for _ in range(10)]
        async with aionet.Sender(receiver.address):
            await until(lambda: sum(reader.at_eof() for reader, _ in silent) == 7)


async def test_a_listener_that_never_answers_is_named_with_the_operation():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(TimeoutError, match=f"{address}.*has not answered the handshake"):
            await aionet.Sender(address, connect_timeout=0.2).__aenter__()


async def test_a_listener_that_speaks_http_is_named():
    async with raw_server() as (address, accept):
        entering = asyncio.create_task(aionet.Sender(address).__aenter__())
        _, writer = await accept()
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        with pytest.raises(aionet.Refused, match=f"{address}.*speaks HTTP"):
            await entering


async def test_a_sender_that_gave_up_on_a_busy_receiver_takes_no_place():
    async with aionet.Receiver(LOOPBACK, senders=1) as receiver:
        with socket.create_connection(host_and_port(receiver)) as early:
            early.sendall(hello())
        async with aionet.Sender(receiver.address) as sender:
            await sender.send(1)
        assert [each.data async for each in receiver] == [1]


async def test_a_receiver_lingers_only_so_long_for_a_sender_that_never_says_bye():
    receiver = await aionet.Receiver(LOOPBACK, senders=1, peer_timeout=0.3).__aenter__()
    with socket.create_connection(host_and_port(receiver)) as mute:
        mute.sendall(hello() + frame(END))
        assert [message async for message in receiver] == []
        start = time.monotonic()
        await within(0.3 + 2, receiver.__aexit__(None, None, None))
        assert time.monotonic() - start >= 0.3


async def test_a_name_in_use_may_be_tried_six_times_and_is_then_refused_for_good():
    retries = []
    async with pair() as (_, receiver):
        for attempt in range(1, 8):
            async with raw_client(receiver, hello(name="a", attempt=attempt)) as (reader, _):
                kind, _, keys = parse_greeting(await read_frame(reader))
            assert kind == REFUSAL
            assert "the name 'a' is in use" in keys["reason"]
            retries.append(keys["retry"])
    assert retries == [True] * 6 + [False]


async def test_a_sender_gets_a_name_whose_holders_last_frames_were_still_on_their_way(
    caplog, monkeypatch
):
    def end_the_holders_stream_once_refused(record):
        if record.event == "refused" and not events(caplog, "refused"):
            holder.sendall(frame(END) + frame(BYE))
        return True

    caplog.set_level(logging.INFO)
    log = logging.getLogger("aionet._channels.listener")
    monkeypatch.setattr(log, "filters", [end_the_holders_stream_once_refused])
    async with aionet.Receiver(LOOPBACK, senders=2) as receiver:
        with socket.create_connection(host_and_port(receiver)) as holder:
            holder.sendall(hello(name="a") + message(NONE))
            assert await received(receiver, 1) == [None]
            async with aionet.Sender(receiver.address, name="a") as sender:
                await sender.send(1)
        assert [(each.sender, each.data) async for each in receiver] == [("a", 1)]
    assert "is in use" in events(caplog, "refused")[0]["cause"]
