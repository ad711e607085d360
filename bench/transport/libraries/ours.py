"""aionet, with its default settings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aionet
from bench.transport.libraries import Receiving, Sending
from bench.transport.payloads import Payload


@asynccontextmanager
async def sender(address: str, payload: Payload) -> AsyncIterator[Sending]:
    async with aionet.Sender(address) as outlet:

        async def send_each(messages: list[Any]) -> None:
            for message in messages:
                await outlet.send(message)

        yield send_each, outlet.flush


@asynccontextmanager
async def receiver(payload: Payload) -> AsyncIterator[Receiving]:
    async with aionet.Receiver("tcp://127.0.0.1:0", senders=1) as inlet:

        async def receive_some(count: int) -> list[Any]:
            return [(await inlet.recv()).data for _ in range(count)]

        yield inlet.address, receive_some
