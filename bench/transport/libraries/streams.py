"""asyncio's streams, on whichever loop runs them, with a size before each message."""

import asyncio
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

from bench.transport.libraries import Receiving, Sending, nothing_to_flush
from bench.transport.payloads import Payload

SIZE = struct.Struct("<q")


@asynccontextmanager
async def sender(address: str, payload: Payload) -> AsyncIterator[Sending]:
    _, writer = await asyncio.open_connection("127.0.0.1", int(address))

    async def send_each(messages: list[Any]) -> None:
        for message in payload.encoded(messages):
            writer.write(SIZE.pack(len(message)) + message)
            await writer.drain()

    with closing(writer):
        yield send_each, nothing_to_flush


@asynccontextmanager
async def receiver(payload: Payload) -> AsyncIterator[Receiving]:
    accepted: asyncio.Future[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Future()
    server = await asyncio.start_server(lambda *ends: accepted.set_result(ends), "127.0.0.1", 0)

    async def receive_some(count: int) -> list[Any]:
        read = (await accepted)[0].readexactly
        frames = [await read(SIZE.unpack(await read(SIZE.size))[0]) for _ in range(count)]
        return payload.decoded(frames)

    with closing(server):
        yield str(server.sockets[0].getsockname()[1]), receive_some
        if accepted.done():
            accepted.result()[1].close()
