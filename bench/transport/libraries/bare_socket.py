"""The limit for small messages: a blocking, buffered socket. Both ends know each message's size."""

import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import cache
from io import BufferedReader, BufferedWriter
from typing import Any

from bench.transport.libraries import Receiving, Sending
from bench.transport.payloads import Payload

BUFFER_BYTES = 64 * 1024


@asynccontextmanager
async def sender(address: str, payload: Payload) -> AsyncIterator[Sending]:
    with (
        socket.create_connection(("127.0.0.1", int(address))) as connection,
        BufferedWriter(socket.SocketIO(connection, "wb"), BUFFER_BYTES) as writer,
    ):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        # As aionet does on loopback, where pacing only slows a connection down.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")

        async def send_each(messages: list[Any]) -> None:
            for message in messages:
                writer.write(message)

        async def flush() -> None:
            writer.flush()

        yield send_each, flush


@asynccontextmanager
async def receiver(payload: Payload) -> AsyncIterator[Receiving]:
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:

        @cache
        def accepted() -> BufferedReader:
            raw = socket.SocketIO(stack.enter_context(listener.accept()[0]), "rb")
            return stack.enter_context(BufferedReader(raw, BUFFER_BYTES))

        async def receive_some(count: int) -> list[Any]:
            read, size = accepted().read, payload.size
            return [read(size) for _ in range(count)]

        yield str(listener.getsockname()[1]), receive_some
