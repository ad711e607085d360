"""Stable-Baselines3, without its handling of time-outs, which the others do not do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer  # type: ignore[import-not-found]

from bench.replay.rows import CHUNK_ROWS, Columns, Rows


class Uniform:
    def __init__(self, rows: Rows) -> None:
        obs, action = rows.example["obs"], rows.example["action"]
        self._buffer = ReplayBuffer(
            rows.capacity,
            Box(-np.inf, np.inf, obs.shape),
            Box(-np.inf, np.inf, action.shape),
            device="cpu",
            n_envs=CHUNK_ROWS,
            handle_timeout_termination=False,
        )
        for chunk in rows.chunks():
            self._buffer.add(**chunk, infos=[])

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        return partial(self._buffer.sample, batch_size)

    def columns(self, batch: Any) -> Columns:
        return {
            "obs": batch.observations.numpy(),
            "action": batch.actions.numpy(),
            "reward": batch.rewards.numpy(),
            "next_obs": batch.next_observations.numpy(),
            "done": batch.dones.numpy(),
        }
