"""iceoryx2's publish and subscribe, with both ends sleeping on events, and no sample dropped."""

import ctypes
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import iceoryx2 as iox  # type: ignore[import-not-found]
import numpy as np

from bench.transport.libraries import Receiving, Sending, nothing_to_flush
from bench.transport.payloads import Payload

QUEUE_BYTES = 16 << 20  # as ours


class Services:
    def __init__(self, name: str, payload: Payload) -> None:
        iox.set_log_level(iox.LogLevel.Error)
        self.node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)
        self.room = max(2, QUEUE_BYTES // payload.size)
        self.data = (
            self._builder(name)
            .publish_subscribe(iox.Slice[ctypes.c_uint8])
            .enable_safe_overflow(False)
            .max_subscribers(1)
            .subscriber_max_buffer_size(self.room)
            .subscriber_max_borrowed_samples(2 * payload.batch_length + 1)
            .open_or_create()
        )
        self.sent = self._builder(f"{name}/sent").event().open_or_create()

    def _builder(self, name: str) -> Any:
        return self.node.service_builder(iox.ServiceName.new(name))


@asynccontextmanager
async def sender(address: str, payload: Payload) -> AsyncIterator[Sending]:
    services = Services(address, payload)
    publisher = (
        services.data.publisher_builder()
        .initial_max_slice_len(payload.size)
        .backpressure_strategy(iox.BackpressureStrategy.RetryUntilDelivered)
        .create()
    )
    notifier = services.sent.notifier_builder().create()

    async def send_each(messages: list[Any]) -> None:
        for message in messages:
            sample = publisher.loan_slice_uninit(message.size)
            ctypes.memmove(sample.payload_ptr, message.ctypes.data, message.size)
            sample.assume_init().send()
            notifier.notify()

    yield send_each, nothing_to_flush


@asynccontextmanager
async def receiver(payload: Payload) -> AsyncIterator[Receiving]:
    name = f"bench-{secrets.token_hex(8)}"
    services, kind = Services(name, payload), ctypes.c_uint8 * payload.size
    subscriber = services.data.subscriber_builder().buffer_size(services.room).create()
    listener = services.sent.listener_builder().create()

    def receive() -> Any:
        while (sample := subscriber.receive()) is None:
            listener.blocking_wait()
        memory: Any = kind.from_address(sample.payload_ptr)
        memory.sample = sample  # It goes back once the array has gone.
        return np.frombuffer(memory, np.uint8)

    async def receive_some(count: int) -> list[Any]:
        return [receive() for _ in range(count)]

    yield name, receive_some
