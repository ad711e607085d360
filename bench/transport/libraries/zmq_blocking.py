"""Blocking pyzmq, PUSH to PULL. It copies, which is its faster mode for small messages."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import zmq  # type: ignore[import-not-found]

from bench.transport.libraries import Receiving, Sending, nothing_to_flush
from bench.transport.payloads import Payload


@asynccontextmanager
async def sender(address: str, payload: Payload) -> AsyncIterator[Sending]:
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.linger = 0
        socket.connect(address)

        async def send_each(messages: list[Any]) -> None:
            for message in payload.encoded(messages):
                socket.send(message)

        yield send_each, nothing_to_flush


@asynccontextmanager
async def receiver(payload: Payload) -> AsyncIterator[Receiving]:
    with zmq.Context() as context, context.socket(zmq.PULL) as socket:
        socket.bind("tcp://127.0.0.1:*")

        async def receive_some(count: int) -> list[Any]:
            return payload.decoded([socket.recv() for _ in range(count)])

        yield socket.last_endpoint.decode(), receive_some
