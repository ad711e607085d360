"""Peers that break the protocol. They are written from docs/wire-protocol.md, with no aionet."""

import asyncio
import contextlib
import json
import socket
import struct
import tracemalloc

import pytest

import aionet
from tests.aionet.pairs import LOOPBACK, PATIENCE, events, received, until

NONE, BYTES, LIST, DICT, ARRAY = b"\0", b"\7", b"\12", b"\14", b"\15"


def frame(body):
    return struct.pack("<q", len(body)) + body


def hello(version=1, **changes):
    keys = {"service": "stream", "session": "s", "attempt": 1, "resume": False, "received": 0}
    keys |= {"max_message_bytes": 0, "name": "raw", "token": ""} | changes
    return frame(b"\3aionet" + struct.pack("<H", version) + json.dumps(keys).encode())


def message(layout, values=b"", bulk=0, slot=255):
    head = struct.pack("<BBIq", 1, slot, len(layout), bulk) + layout + values
    return struct.pack("<q", len(head) + bulk) + head


def array(dtype, *shape):
    return ARRAY + struct.pack(
        f"<H{len(dtype)}sBB{len(shape)}q", len(dtype), dtype, 0, len(shape), *shape
    )


@contextlib.asynccontextmanager
async def raw_peer(receiver, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", receiver.address.rpartition(":")[2])
    try:
        writer.write(data)
        yield reader
    finally:
        writer.close()


async def until_closed(reader):
    with contextlib.suppress(ConnectionError):
        await asyncio.wait_for(reader.read(), PATIENCE)


async def test_a_client_written_from_the_specification_is_understood():
    row = DICT + struct.pack("<I", 1) + b"\11\3obs" + array(b"<i2", 2)
    stream = message(row, b"\1\0\2\0", slot=0) + message(b"", b"\3\0\4\0", slot=0)
    async with (
        aionet.Receiver(LOOPBACK, senders=1) as receiver,
        raw_peer(receiver, hello() + stream + frame(b"") + frame(b"\6")) as reader,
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
            async with raw_peer(receiver, hello() + message(NONE) + data) as reader:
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
    "token": (hello(token="guess"), "token is wrong"),
    "service": (hello(service="replay"), "serves 'stream'"),
    "name": (hello(name="\x1b[2J"), "printable"),
    "types": (hello(received="1"), "bad 'received'"),
    "json": (frame(b"\3aionet\1\0" + b"[" * 4000), "not JSON"),
    "dgl": (frame(bytes(44)), "protocol='dgl'"),
    "silent": (b"", "no handshake within 0.3 s"),
    "half": (hello()[:20], "no handshake within 0.3 s"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_GREETINGS.values(), ids=list(BAD_GREETINGS))
async def test_a_bad_greeting_is_logged_with_its_origin_and_takes_no_senders_place(
    data, cause, caplog
):
    async with aionet.Receiver(LOOPBACK, senders=1, peer_timeout=0.3) as receiver:
        async with raw_peer(receiver, data) as reader:
            await until_closed(reader)
        [refusal] = events(caplog, "refused")
        assert cause in refusal["cause"]
        assert refusal["peer"].startswith("tcp://127.0.0.1:")
        async with aionet.Sender(receiver.address) as sender:
            await sender.send(1)
        assert [each.data async for each in receiver] == [1]


async def test_a_time_out_in_mid_message_loses_nothing():
    whole = message(BYTES, struct.pack("<q", 5) + b"hello")
    async with aionet.Receiver(LOOPBACK, senders=1) as receiver:
        _, writer = await asyncio.open_connection("127.0.0.1", receiver.address.rpartition(":")[2])
        with contextlib.closing(writer):
            writer.write(hello() + whole[:-2])
            await receiver.wait()
            with pytest.raises(TimeoutError):
                await receiver.recv(timeout=0.05)
            writer.write(whole[-2:])
            assert await received(receiver, 1) == [b"hello"]


async def test_silent_connections_cannot_lock_a_sender_out(monkeypatch):
    monkeypatch.setattr("aionet._channels.listener._MAX_HANDSHAKES", 4)
    async with (
        aionet.Receiver(LOOPBACK, senders=1) as receiver,
        contextlib.AsyncExitStack() as stack,
    ):
        silent = [await stack.enter_async_context(raw_peer(receiver, b"")) for _ in range(10)]
        async with aionet.Sender(receiver.address, connect_timeout=5):
            await until(lambda: sum(reader.at_eof() for reader in silent) == 7)


@pytest.mark.parametrize(
    ("answer", "error", "text"),
    [
        (b"", TimeoutError, "has not answered the handshake"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", aionet.Refused, "speaks HTTP"),
    ],
)
async def test_a_listener_that_is_not_aionet_is_named_with_the_operation(answer, error, text):
    async def serve(reader, writer):
        with contextlib.closing(writer):
            writer.write(answer)
            await until_closed(reader)
        served.set()

    served = asyncio.Event()
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        address = f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with pytest.raises(error, match=f"{address}.*{text}"):
            await aionet.Sender(address, connect_timeout=1).__aenter__()
        await served.wait()


async def test_a_sender_that_gave_up_on_a_busy_receiver_takes_no_place():
    async with aionet.Receiver(LOOPBACK, senders=1) as receiver:
        with socket.create_connection(("127.0.0.1", receiver.address.rpartition(":")[2])) as early:
            early.sendall(hello())
        async with aionet.Sender(receiver.address) as sender:
            await sender.send(1)
        assert [each.data async for each in receiver] == [1]
