"""One pass over a loader: the batches of one iteration, prepared ahead on threads."""

import asyncio
import collections
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aionet._internal import get_logger
from training.sources._threads import Threads, outcome
from training.sources.selfplay._window import Window

_log = get_logger(__name__)

Batch = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Draws:
    """Each batch has a seed of its own, so neither threads nor earlier batches affect it."""

    window: Window
    iteration: int
    seed: int
    batch_size: int
    batches: int

    def batch(self, index: int) -> Batch:
        sequence = np.random.SeedSequence(self.seed, spawn_key=(self.iteration, index))
        return self.window.sample(self.batch_size, int(sequence.generate_state(1, np.uint64)[0]))


class Pass:
    """Not a generator: one that is left early would wait for the garbage collector to end it."""

    def __init__(
        self, begin: Callable[["Pass"], Awaitable[Draws]], pool: Threads, ahead: int
    ) -> None:
        self._begin, self._pool, self._ahead = begin, pool, ahead
        self._draws: Draws | None = None
        self._pending: collections.deque[asyncio.Future[Batch]] = collections.deque()
        self._given = 0
        self._began = 0.0
        self._has_ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        """Return the next batch. Cancelling it loses none."""
        if self._has_ended:
            raise StopAsyncIteration
        if self._draws is None:
            self._draws = await self._begin(self)
            self._began = time.monotonic()
        draws, pending = self._draws, self._pending
        if self._given == draws.batches:
            self.end()
            raise StopAsyncIteration
        while len(pending) < min(self._ahead, draws.batches - self._given):
            pending.append(self._pool.start(draws.batch, self._given + len(pending)))
        batch = await outcome(pending[0])
        if self._has_ended:
            raise StopAsyncIteration
        pending.popleft()
        self._given += 1
        return batch

    async def aclose(self) -> None:
        self.end()

    def end(self) -> None:
        """Let go of the window and of the batches that were made ahead."""
        if self._draws is not None:
            _log.info(
                "iteration trained",
                iteration=self._draws.iteration,
                batches=self._given,
                training_seconds=round(time.monotonic() - self._began, 3),
            )
        self._has_ended, self._draws = True, None
        self._pending.clear()
