"""Durable queues. Each module has `serve(folder, **options)`, which yields a `Service`.

Its `adding(folder, **options)` yields the `Adder` that `round_trip.py` times.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from bench.replay.rows import Columns

CAPACITY = 1 << 21  # the most rows that a round writes


class Client(Protocol):
    async def write(self, columns: Columns) -> None:
        """Return once the server has confirmed these rows."""

    async def consume(self, count: int) -> Columns:
        """Lease the oldest rows, and then acknowledge them."""


class Service(NamedTuple):
    """`compact` cuts the log short between rounds, and returns once the server is idle."""

    connect: Callable[[], AbstractAsyncContextManager[Client]]
    compact: Callable[[], Awaitable[None]]
