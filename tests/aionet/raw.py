"""Peers written from docs/reference/wire-protocol.md, with no aionet."""

import asyncio
import contextlib
import json
import struct

from tests.waiting import PATIENCE

MESSAGE, ACK, HELLO, WELCOME, REFUSAL, BYE, CLOSE, ABORT = (bytes([n]) for n in range(1, 9))
END = b""


def frame(body):
    return struct.pack("<q", len(body)) + body


def greeting(kind, keys, version=1):
    return frame(kind + b"aionet" + struct.pack("<H", version) + json.dumps(keys).encode())


def hello(version=1, **changes):
    keys = {"service": "stream", "session": "s", "attempt": 1, "resume": False, "received": 0}
    keys |= {"max_message_bytes": 0, "name": "raw", "token": ""} | changes
    return greeting(HELLO, keys, version)


def welcome(version=1, **changes):
    keys = {"name": "raw", "received": 0, "max_message_bytes": 1 << 30} | changes
    return greeting(WELCOME, keys, version)


def parse_greeting(body):
    """Its kind, version and keys."""
    assert body[1:7] == b"aionet"
    return body[:1], int.from_bytes(body[7:9], "little"), json.loads(body[9:])


def parse_ack(body):
    kind, count = struct.unpack("<cq", body)
    assert kind == ACK
    return count


async def read_frame(reader):
    async with asyncio.timeout(PATIENCE):
        [size] = struct.unpack("<q", await reader.readexactly(8))
        return await reader.readexactly(size)


async def until_closed(reader):
    with contextlib.suppress(ConnectionError):
        await asyncio.wait_for(reader.read(), PATIENCE)


def host_and_port(receiver):
    return "127.0.0.1", int(receiver.address.rpartition(":")[2])


@contextlib.asynccontextmanager
async def raw_client(receiver, data):
    """Connect and write `data`. Yield the reader and the writer."""
    reader, writer = await asyncio.open_connection(*host_and_port(receiver))
    with contextlib.closing(writer):
        writer.write(data)
        yield reader, writer


@contextlib.asynccontextmanager
async def raw_server():
    """Yield an address, and a function that waits for a connection's reader and writer."""
    waiting = asyncio.Queue()
    with contextlib.ExitStack() as writers:

        def on_connection(reader, writer):
            writers.callback(writer.close)
            waiting.put_nowait((reader, writer))

        server = await asyncio.start_server(on_connection, "127.0.0.1", 0)
        with contextlib.closing(server):
            address = f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            yield address, lambda: asyncio.wait_for(waiting.get(), PATIENCE)
