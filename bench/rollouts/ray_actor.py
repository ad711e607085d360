"""A Ray actor that holds a bounded queue of groups, and keeps a batch until it is acknowledged."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from bench.pipeline.isolation import started_ray
from bench.rollouts.rows import BATCH, CAPACITY, GROUP, Tally, groups_of, ready_groups


class Queue:
    def __init__(self) -> None:
        self._groups: asyncio.Queue[Any] = asyncio.Queue(CAPACITY // GROUP)
        self._taken: dict[int, list[Any]] = {}

    async def put(self, group: Any) -> None:
        await self._groups.put(group)

    async def take(self, lease: int) -> list[Any]:
        self._taken[lease] = [await self._groups.get() for _ in range(BATCH // GROUP)]
        return self._taken[lease]

    async def ack(self, lease: int) -> None:
        del self._taken[lease]


class Generator:
    def __init__(self, queue: Any, in_flight: int) -> None:
        self._queue, self._in_flight, self._ready = queue, in_flight, ready_groups()

    async def put(self, rows: range) -> None:
        pending: deque[Any] = deque()
        for group in groups_of(rows, self._ready):
            pending.append(self._queue.put.remote(group))
            if len(pending) == self._in_flight:
                await pending.popleft()
        await asyncio.gather(*pending)


@contextmanager
def rate(in_flight: int) -> Iterator[Callable[[float], float]]:
    with started_ray(1 << 29) as ray:
        queue, tally = ray.remote(num_cpus=0)(Queue).remote(), Tally()
        generator = ray.remote(num_cpus=0)(Generator).remote(queue, in_flight)
        ray.get([generator.put.remote(range(0)), queue.__ray_ready__.remote()])

        def run_round(seconds: float) -> float:
            rows, numbers = tally.begin(seconds), []
            putting = generator.put.remote(rows)
            for lease in rows[::BATCH]:
                groups = ray.get(queue.take.remote(lease))
                numbers.append(np.concatenate([group["number"] for group in groups]))
                ray.get(queue.ack.remote(lease))
            joined = (group["tokens"] for group in groups)
            tokens = (row for values, offsets in joined for row in np.split(values, offsets[1:-1]))
            figure = tally.end(numbers, tokens)
            ray.get(putting)
            return figure

        yield run_round
