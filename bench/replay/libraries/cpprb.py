"""cpprb, told each field's shape and type. It has no nested fields, so it gets flat ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cpprb  # type: ignore[import-not-found]
import numpy as np

from bench.replay.libraries import ALPHA, BETA
from bench.replay.rows import EPISODE_ROWS, Columns, Rows, pieces, singles
from bench.replay.steps import FRAME, GAMMA, N_STEP, STACK


class Uniform:
    def __init__(self, rows: Rows, width: int = 1) -> None:
        fields = {k: {"shape": v.shape or 1, "dtype": v.dtype} for k, v in rows.example.items()}
        self._buffer, self._width = self._create(rows.capacity, fields), width
        for chunk in rows.chunks():
            self._fill(chunk)

    def _create(self, capacity: int, fields: dict[str, Any]) -> Any:
        return cpprb.ReplayBuffer(capacity, fields)

    def _fill(self, chunk: Columns) -> None:
        self._buffer.add(**chunk)

    def writer(self, columns: Columns) -> Callable[[], None]:
        calls = singles(columns) if self._width == 1 else pieces(columns, self._width)
        add, end_episode = self._buffer.add, self._buffer.on_episode_end

        def write() -> None:
            for fields in calls:
                add(**fields)
            end_episode()

        return write

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        return partial(self._buffer.sample, batch_size)

    def columns(self, batch: Any) -> Columns:
        return {name: batch[name] for name in batch.keys() - {"weights", "indexes"}}


class Prioritized(Uniform):
    def _create(self, capacity: int, fields: dict[str, Any]) -> Any:
        return cpprb.PrioritizedReplayBuffer(capacity, fields, alpha=ALPHA)

    def learner(self, priorities: Any) -> Callable[[], Any]:
        buffer, size = self._buffer, len(priorities)

        def learn() -> Any:
            batch = buffer.sample(size, beta=BETA)
            buffer.update_priorities(batch["indexes"], priorities)
            return batch

        return learn


class NStep(Uniform):
    def _create(self, capacity: int, fields: dict[str, Any]) -> Any:
        fields["done"] = {}  # it does arithmetic on this one, so it must be a float
        n_step = {"size": N_STEP, "gamma": GAMMA, "rew": "reward", "next": "next_obs"}
        return cpprb.ReplayBuffer(capacity, fields, Nstep=n_step)

    def _fill(self, chunk: Columns) -> None:
        for episode in pieces(chunk, EPISODE_ROWS):
            self._buffer.add(**episode)
            self._buffer.on_episode_end()

    def columns(self, batch: Any) -> Columns:
        return {**batch, "discount": GAMMA**N_STEP * (1 - batch["done"])}


class Stacked(Uniform):
    """It wants the stack on the last axis. A view is many times faster for it than a copy."""

    def _create(self, capacity: int, fields: dict[str, Any]) -> Any:
        del fields["next_obs"]
        fields["obs"]["shape"] = (*FRAME, STACK)
        return cpprb.ReplayBuffer(capacity, fields, next_of="obs", stack_compress="obs")

    def _fill(self, chunk: Columns) -> None:
        self._buffer.add(**_move_stacks(chunk, 1, -1))
        self._buffer.on_episode_end()

    def writer(self, columns: Columns) -> Callable[[], None]:
        return super().writer(_move_stacks(columns, 1, -1))

    def columns(self, batch: Any) -> Columns:
        return {**_move_stacks(batch, -1, 1), "discount": GAMMA * ~batch["done"]}


def _move_stacks(columns: Columns, source: int, destination: int) -> Columns:
    moved = {name: np.moveaxis(columns[name], source, destination) for name in ("obs", "next_obs")}
    return {**columns, **moved}
