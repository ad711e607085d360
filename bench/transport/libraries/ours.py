"""aionet, with its default settings."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from ssl import SSLContext
from typing import Any

import aionet
from bench.transport.libraries import Duplex, Listening, Receiving, Sending
from bench.transport.payloads import Payload

ANY_PORT = "tcp://127.0.0.1:0"


@asynccontextmanager
async def sender(
    address: str, payload: Payload, copy: bool = True, ssl: SSLContext | None = None, **options: Any
) -> AsyncIterator[Sending]:
    async with aionet.Sender(address, ssl=ssl, **options) as outlet:

        async def send_each(messages: list[Any]) -> None:
            for message in messages:
                await outlet.send(message)

        async def lend_each(messages: list[Any]) -> None:
            for message in messages:
                await outlet.send(message, copy=False)

        yield send_each if copy else lend_each, outlet.flush


@asynccontextmanager
async def receiver(
    payload: Payload, many: bool = False, ssl: SSLContext | None = None
) -> AsyncIterator[Receiving]:
    async with aionet.Receiver(ANY_PORT, senders=1, ssl=ssl) as inlet:

        async def receive_some(count: int) -> list[Any]:
            return [(await inlet.recv()).data for _ in range(count)]

        async def receive_many(count: int) -> list[Any]:
            received: list[Any] = []
            while missing := count - len(received):
                received += [message.data for message in await inlet.recv_many(missing)]
            return received

        yield inlet.address, receive_many if many else receive_some


@asynccontextmanager
async def dial(address: str) -> AsyncIterator[Duplex]:
    """Replies come over a second connection, whose address is the first message."""
    async with aionet.Receiver(ANY_PORT, senders=1) as inlet, aionet.Sender(address) as outlet:
        await outlet.send(inlet.address)
        yield _duplex(outlet, inlet)


@asynccontextmanager
async def listen() -> AsyncIterator[Listening]:
    async with aionet.Receiver(ANY_PORT, senders=1) as inlet, AsyncExitStack() as stack:

        async def accept() -> Duplex:
            reply_address = (await inlet.recv()).data
            return _duplex(await stack.enter_async_context(aionet.Sender(reply_address)), inlet)

        yield inlet.address, accept


def _duplex(outlet: aionet.Sender, inlet: aionet.Receiver) -> Duplex:
    async def receive() -> Any:
        return (await inlet.recv()).data

    return outlet.send, receive
