"""Blocking pyzmq, PUSH to PULL. Round trips share one connection, between two DEALER sockets."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import zmq

from bench.transport.libraries import Duplex, Listening, Receiving, Sending, nothing_to_flush
from bench.transport.payloads import Payload


@asynccontextmanager
async def sender(
    address: str, payload: Payload, copy: bool = True, queue_bytes: int | None = None
) -> AsyncIterator[Sending]:
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        if queue_bytes:
            socket.sndhwm = payload.count_in(queue_bytes)
        socket.linger = 0
        socket.connect(address)

        async def send_each(messages: list[Any]) -> None:
            for message in payload.encoded(messages):
                socket.send(message, 0, copy)

        yield send_each, nothing_to_flush


@asynccontextmanager
async def receiver(
    payload: Payload, copy: bool = True, queue_bytes: int | None = None
) -> AsyncIterator[Receiving]:
    with zmq.Context() as context, context.socket(zmq.PULL) as socket:
        if queue_bytes:
            socket.rcvhwm = payload.count_in(queue_bytes)
        socket.bind("tcp://127.0.0.1:*")

        async def receive_some(count: int) -> list[Any]:
            return payload.decoded([socket.recv(copy=copy) for _ in range(count)])

        yield socket.get_string(zmq.LAST_ENDPOINT), receive_some


@asynccontextmanager
async def dial(address: str) -> AsyncIterator[Duplex]:
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.connect(address)
        yield _duplex(socket)


@asynccontextmanager
async def listen() -> AsyncIterator[Listening]:
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.bind("tcp://127.0.0.1:*")

        async def accept() -> Duplex:
            return _duplex(socket)

        yield socket.get_string(zmq.LAST_ENDPOINT), accept


def _duplex(socket: Any) -> Duplex:
    async def send(message: bytes) -> None:
        socket.send(message)

    async def receive() -> Any:
        return socket.recv()

    return send, receive
