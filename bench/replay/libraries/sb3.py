"""Stable-Baselines3, without its handling of time-outs, so that it does the least work it can.

Its only way to add many rows is to have that many environments. So that any number of them fills
quickly, the first rows are written straight into its arrays.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers

from bench.replay.rows import CHUNK_ROWS, Columns, Rows, flatten, nest, pieces
from bench.replay.steps import GAMMA, N_STEP

# In the order of the arguments of `add`.
THEIR_NAMES = {
    "obs": "observations",
    "next_obs": "next_observations",
    "action": "actions",
    "reward": "rewards",
    "done": "dones",
}


class Uniform:
    def __init__(self, rows: Rows, width: int = 1) -> None:
        example = nest(rows.example)
        self._buffer = self._kind(example)(
            rows.capacity,
            _space(example["obs"]),
            _space(example["action"]),
            device="cpu",
            n_envs=width,
            handle_timeout_termination=False,
        )
        self._fill(rows)

    def _kind(self, example: dict[str, Any]) -> Any:
        nested = isinstance(example["obs"], dict)
        return buffers.DictReplayBuffer if nested else buffers.ReplayBuffer

    def _fill(self, rows: Rows) -> None:
        held = vars(self._buffer)
        arrays = flatten({k: held[theirs] for k, theirs in THEIR_NAMES.items() if theirs in held})
        for number, chunk in enumerate(rows.chunks()):
            for name, array in arrays.items():
                part = array.reshape(-1, *array.shape[2:])[number * CHUNK_ROWS :][:CHUNK_ROWS]
                part[:] = chunk[name][: len(part)].reshape(part.shape)
        self._buffer.full = True

    def writer(self, columns: Columns) -> Callable[[], None]:
        steps = map(nest, pieces(columns, self._buffer.n_envs))
        calls: list[tuple[Any, ...]] = [(*map(step.get, THEIR_NAMES), []) for step in steps]
        add = self._buffer.add

        def write() -> None:
            for arguments in calls:
                add(*arguments)

        return write

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        return partial(self._buffer.sample, batch_size)

    def columns(self, batch: Any) -> Columns:
        return flatten(
            {name: _arrays(getattr(batch, theirs)) for name, theirs in THEIR_NAMES.items()}
        )


class NStep(Uniform):
    def _kind(self, example: dict[str, Any]) -> Any:
        return partial(buffers.NStepReplayBuffer, n_steps=N_STEP, gamma=GAMMA)

    def columns(self, batch: Any) -> Columns:
        return {**super().columns(batch), "discount": _arrays(batch.discounts * (1 - batch.dones))}


class Stacked(Uniform):
    def _kind(self, example: dict[str, Any]) -> Any:
        return partial(buffers.ReplayBuffer, optimize_memory_usage=True)

    def columns(self, batch: Any) -> Columns:
        return {**super().columns(batch), "discount": _arrays(GAMMA * (1 - batch.dones))}


def _space(value: Any) -> Any:
    if isinstance(value, dict):
        return spaces.Dict({name: _space(inner) for name, inner in value.items()})
    return spaces.Box(0, 1, np.shape(value) or (1,), value.dtype)  # buffers ignore the bounds


def _arrays(value: Any) -> Any:
    return {k: v.numpy() for k, v in value.items()} if isinstance(value, dict) else value.numpy()
