"""Tianshou, loaded from whole columns because its `add` takes one row at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tianshou import data  # type: ignore[import-not-found]

from bench.replay.libraries import ALPHA, BETA, call_with_each
from bench.replay.rows import CHUNK_ROWS, Columns, Rows, singles
from bench.replay.steps import GAMMA, STACK

THEIR_NAMES = {
    "obs": "obs",
    "action": "act",
    "reward": "rew",
    "next_obs": "obs_next",
    "done": "terminated",
}


class Uniform:
    def __init__(self, rows: Rows, width: int = 1) -> None:
        assert width == 1
        whole: dict[str, Any] = {}
        for number, chunk in enumerate(rows.chunks()):
            for name, column in self._stored(_renamed(chunk)).items():
                if name not in whole:
                    whole[name] = np.empty((rows.capacity, *column.shape[1:]), column.dtype)
                whole[name][number * CHUNK_ROWS :][:CHUNK_ROWS] = column
        # What its `from_data` does, which takes no options.
        self._buffer = self._create(rows.capacity)
        self._buffer.set_batch(data.Batch(**whole, done=whole["terminated"].copy()))
        self._buffer._size = rows.capacity

    def _create(self, capacity: int) -> Any:
        return data.ReplayBuffer(capacity)

    def _stored(self, columns: Columns) -> Columns:
        return columns

    def writer(self, columns: Columns) -> Callable[[], None]:
        steps = [data.Batch(row) for row in singles(_renamed(columns))]
        return call_with_each(self._buffer.add, steps)

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        return partial(self._buffer.sample, batch_size)

    def columns(self, batch: Any) -> Columns:
        steps, _indices = batch
        return {name: steps[theirs] for name, theirs in THEIR_NAMES.items()}


class Prioritized(Uniform):
    def _create(self, capacity: int) -> Any:
        buffer = data.PrioritizedReplayBuffer(capacity, alpha=ALPHA, beta=BETA)
        buffer.init_weight(np.arange(capacity))
        return buffer

    def learner(self, priorities: Any) -> Callable[[], Any]:
        buffer, size = self._buffer, len(priorities)

        def learn() -> Any:
            batch = buffer.sample(size)
            buffer.update_weight(batch[1], priorities)
            return batch

        return learn


class Stacked(Uniform):
    """The settings of its own Atari examples."""

    def _create(self, capacity: int) -> Any:
        return data.ReplayBuffer(
            capacity, stack_num=STACK, ignore_obs_next=True, save_only_last_obs=True
        )

    def _stored(self, columns: Columns) -> Columns:
        kept = {name: column for name, column in columns.items() if name != "obs_next"}
        return {**kept, "obs": columns["obs"][:, -1]}

    def columns(self, batch: Any) -> Columns:
        columns = super().columns(batch)
        return {**columns, "discount": GAMMA * ~columns["done"]}


def _renamed(columns: Columns) -> Columns:
    theirs = {THEIR_NAMES[name]: column for name, column in columns.items()}
    return {**theirs, "truncated": np.zeros_like(columns["done"])}
