"""Tianshou, loaded from whole columns because its `add` takes one row at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tianshou.data import ReplayBuffer  # type: ignore[import-not-found]

from bench.replay.rows import Columns, Rows

THEIR_NAMES = {
    "obs": "obs",
    "action": "act",
    "reward": "rew",
    "next_obs": "obs_next",
    "done": "done",
}


class Uniform:
    def __init__(self, rows: Rows) -> None:
        chunks = list(rows.chunks())
        data = {
            theirs: np.concatenate([chunk[name] for chunk in chunks])
            for name, theirs in THEIR_NAMES.items()
        }
        self._buffer = ReplayBuffer.from_data(
            **data, terminated=data["done"].copy(), truncated=np.zeros_like(data["done"])
        )

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        return partial(self._buffer.sample, batch_size)

    def columns(self, batch: Any) -> Columns:
        steps, _indices = batch
        return {name: steps[theirs] for name, theirs in THEIR_NAMES.items()}
