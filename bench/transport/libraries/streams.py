"""asyncio's streams, on whichever loop runs them, with a size before each message."""

import asyncio
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

from bench.transport.libraries import Duplex, Listening, Receiving, Sending, nothing_to_flush
from bench.transport.payloads import Payload

SIZE = struct.Struct("<q")
LARGE_BYTES = 64 * 1024
Ends = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@asynccontextmanager
async def sender(address: str, payload: Payload) -> AsyncIterator[Sending]:
    _, writer = await asyncio.open_connection("127.0.0.1", int(address))

    async def send_each(messages: list[Any]) -> None:
        for message in payload.encoded(messages):
            writer.write(SIZE.pack(len(message)) + message)
            await writer.drain()

    async def send_each_large(messages: list[Any]) -> None:
        # A second write costs less than copying the message behind its size.
        for message in payload.encoded(messages):
            writer.write(SIZE.pack(len(message)))
            writer.write(message)
            await writer.drain()

    with closing(writer):
        yield send_each if payload.size < LARGE_BYTES else send_each_large, nothing_to_flush


@asynccontextmanager
async def receiver(payload: Payload) -> AsyncIterator[Receiving]:
    accepted: asyncio.Future[Ends] = asyncio.Future()
    # With a limit below one message, the reader would pause and resume at every read.
    limit = max(LARGE_BYTES, payload.size)
    server = await asyncio.start_server(
        lambda *ends: accepted.set_result(ends), "127.0.0.1", 0, limit=limit
    )

    async def receive_some(count: int) -> list[Any]:
        read = (await accepted)[0].readexactly
        frames = [await read(SIZE.unpack(await read(SIZE.size))[0]) for _ in range(count)]
        return payload.decoded(frames)

    with closing(server):
        yield str(server.sockets[0].getsockname()[1]), receive_some
        if accepted.done():
            accepted.result()[1].close()


@asynccontextmanager
async def dial(address: str) -> AsyncIterator[Duplex]:
    reader, writer = await asyncio.open_connection("127.0.0.1", int(address))
    with closing(writer):
        yield _duplex(reader, writer)


@asynccontextmanager
async def listen() -> AsyncIterator[Listening]:
    accepted: asyncio.Future[Ends] = asyncio.Future()
    server = await asyncio.start_server(lambda *ends: accepted.set_result(ends), "127.0.0.1", 0)

    async def accept() -> Duplex:
        return _duplex(*await accepted)

    with closing(server):
        yield str(server.sockets[0].getsockname()[1]), accept
        if accepted.done():
            accepted.result()[1].close()


def _duplex(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Duplex:
    async def send(message: bytes) -> None:
        writer.write(SIZE.pack(len(message)) + message)
        await writer.drain()

    async def receive() -> bytes:
        return await reader.readexactly(SIZE.unpack(await reader.readexactly(SIZE.size))[0])

    return send, receive
