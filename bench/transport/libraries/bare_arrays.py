"""The limit for large arrays: a blocking socket, read straight into a new array for each."""

import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import cache
from typing import Any

import numpy as np

from bench.transport.libraries import Receiving, Sending, nothing_to_flush
from bench.transport.payloads import Payload


@asynccontextmanager
async def sender(address: str, payload: Payload) -> AsyncIterator[Sending]:
    with socket.create_connection(("127.0.0.1", int(address))) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        # As aionet does on loopback, where pacing only slows a connection down.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")

        async def send_each(messages: list[Any]) -> None:
            for message in messages:
                connection.sendall(message)

        yield send_each, nothing_to_flush


@asynccontextmanager
async def receiver(payload: Payload) -> AsyncIterator[Receiving]:
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:

        @cache
        def accepted() -> socket.socket:
            return stack.enter_context(listener.accept()[0])

        async def receive_some(count: int) -> list[Any]:
            return [_read_array(accepted(), payload.size) for _ in range(count)]

        yield str(listener.getsockname()[1]), receive_some


def _read_array(connection: socket.socket, size: int) -> Any:
    array = np.empty(size, np.uint8)
    missing = array.data
    while missing:
        if not (count := connection.recv_into(missing, 0, socket.MSG_WAITALL)):
            raise EOFError("the sender closed the connection inside a message")
        missing = missing[count:]
    return array
