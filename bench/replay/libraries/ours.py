"""rbcore, with its default settings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import rbcore
from bench.replay.libraries import ALPHA, BETA, call_with_each
from bench.replay.rows import Columns, Rows, flatten, nest, pieces, singles
from bench.replay.steps import GAMMA, N_STEP, STACK


class Uniform:
    def __init__(self, rows: Rows, width: int = 1) -> None:
        self._buffer, self._width = self._create(rows.capacity), width
        for chunk in rows.chunks():
            self._buffer.extend(nest(self._convert(chunk)))

    def _create(self, capacity: int) -> Any:
        return rbcore.ReplayBuffer(capacity, seed=0)

    def _convert(self, columns: Columns) -> Columns:
        return columns

    def writer(self, columns: Columns) -> Callable[[], None]:
        columns = self._convert(columns)
        if self._width == 1:
            return call_with_each(self._buffer.add, [nest(row) for row in singles(columns)])
        return call_with_each(self._buffer.extend, [nest(p) for p in pieces(columns, self._width)])

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        return partial(self._buffer.sample, batch_size)

    def columns(self, batch: Any) -> Columns:
        return flatten(batch)


class Prioritized(Uniform):
    def _create(self, capacity: int) -> Any:
        return rbcore.ReplayBuffer(capacity, sampler=rbcore.Prioritized(alpha=ALPHA), seed=0)

    def learner(self, priorities: Any) -> Callable[[], Any]:
        buffer, size = self._buffer, len(priorities)

        def learn() -> Any:
            batch = buffer.sample(size, beta=BETA)
            buffer.update_priorities(batch.ids, priorities)
            return batch

        return learn


class Windows(Uniform):
    def __init__(self, rows: Rows, length: int) -> None:
        super().__init__(rows)
        self._length = length

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        count = batch_size // self._length
        return partial(self._buffer.sample_windows, count, length=self._length, by="episode")


class NStep(Uniform):
    def _create(self, capacity: int) -> Any:
        return rbcore.TransitionBuffer(capacity, n_step=N_STEP, gamma=GAMMA, seed=0)

    def _convert(self, columns: Columns) -> Columns:
        steps = dict(columns)
        done = steps.pop("done")
        return {**steps, "terminated": done, "truncated": np.zeros_like(done)}


class Stacked(NStep):
    def _create(self, capacity: int) -> Any:
        return rbcore.TransitionBuffer(capacity, frame_stack=STACK, gamma=GAMMA, seed=0)

    def _convert(self, columns: Columns) -> Columns:
        newest = {name: columns[name][:, -1] for name in ("obs", "next_obs")}
        return super()._convert({**columns, **newest})
