"""A blocking socket with no framing, as a yardstick: both ends know each message's size."""

import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import cache
from io import BufferedReader
from typing import Any

from bench.transport.libraries import Receiving, Sending
from bench.transport.payloads import Payload


@asynccontextmanager
async def sender(address: str, payload: Payload) -> AsyncIterator[Sending]:
    with socket.create_connection(("127.0.0.1", int(address))) as connection:

        async def send_each(messages: list[Any]) -> None:
            for message in messages:
                connection.sendall(message)

        async def flush() -> None:
            # Nagle's algorithm joins small writes, but would delay a round's last one.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, False)

        yield send_each, flush


@asynccontextmanager
async def receiver(payload: Payload) -> AsyncIterator[Receiving]:
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:

        @cache
        def accepted() -> BufferedReader:
            connection = stack.enter_context(listener.accept()[0])
            return stack.enter_context(BufferedReader(socket.SocketIO(connection, "rb"), 1 << 16))

        async def receive_some(count: int) -> list[Any]:
            read, size = accepted().read, payload.size
            return [read(size) for _ in range(count)]

        yield str(listener.getsockname()[1]), receive_some
