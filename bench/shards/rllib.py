"""RLlib's replay buffers, each in a Ray actor, to which other actors write directly."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import cycle
from time import monotonic
from typing import Any

import numpy as np

from bench.harness import Corrupt
from bench.pipeline.isolation import started_ray
from bench.pipeline.rates import ACTORS
from bench.pipeline.roles import POOL_ROWS
from bench.pipeline.rows import checked_numbers, vector
from bench.replay.rows import Columns, pieces

PENDING_ROWS = 8192  # as ours


class Shard:
    """`unit` is "episodes" for the buffer of RLlib's new API, or the old one's storage unit."""

    def __init__(self, unit: str, capacity: int) -> None:
        buffers, self._unit = import_module("ray.rllib.utils.replay_buffers"), unit
        if unit == "episodes":
            self._buffer = buffers.EpisodeReplayBuffer(capacity)
        else:
            self._buffer = buffers.ReplayBuffer(capacity, storage_unit=unit)

    def add(self, chunk: Any) -> None:
        self._buffer.add(chunk)

    def audit(self) -> int:
        """Check some rows, and return how many have ever been added."""
        if self._unit != "episodes":
            batch = self._buffer.sample(64)
            checked_numbers(
                "vector", {name: batch[name] for name in vector(np.arange(1))}, POOL_ROWS
            )
            return int(self._buffer.stats()["added_count"])
        for step in self._buffer.sample(64, sample_episodes=True, n_step=1):
            due = vector(np.array([int(step.get_rewards(0))]))
            if not np.array_equal(step.get_observations(0), due["obs"][0]):
                raise Corrupt("a sampled step has another's observation")
        return int(self._buffer.get_added_timesteps())


class Writer:
    def __init__(self, shard: Any, unit: str, width: int) -> None:
        self._ray, self._shard, self._width, self._sent = import_module("ray"), shard, width, 0
        self._is_episode = unit == "episodes"
        make = _episode if self._is_episode else import_module("ray.rllib").SampleBatch
        self._chunks = cycle([make(each) for each in pieces(vector(np.arange(POOL_ROWS)), width)])

    def act(self, seconds: float, at_least: int) -> tuple[int, float, float]:
        pending: deque[Any] = deque()
        rows, began = 0, monotonic()
        while rows < at_least or monotonic() < began + seconds:
            chunk = next(self._chunks)
            if self._is_episode:
                chunk.id_ = str(self._sent + rows)
            pending.append(self._shard.add.remote(chunk))
            rows += self._width
            if len(pending) * self._width >= PENDING_ROWS:
                self._ray.get(pending.popleft())
        self._ray.get(list(pending))
        self._sent += rows
        return rows, began, monotonic()


def _episode(columns: Columns) -> Any:
    """An episode of arrays, as an `EnvRunner` hands it over."""
    episode = import_module("ray.rllib.env.single_agent_episode").SingleAgentEpisode(
        observations=[*columns["obs"], columns["obs"][-1]],
        actions=list(columns["action"]),
        rewards=list(columns["reward"]),
        terminated=True,
        len_lookback_buffer=0,
    )
    return episode.to_numpy()


@contextmanager
def inserts(unit: str, capacity: int, width: int) -> Iterator[Callable[[float], float]]:
    """Rows a second into full buffers, one for each writer. `capacity` is that of all."""
    with started_ray(1 << 28) as ray:
        shards = [
            ray.remote(num_cpus=0)(Shard).remote(unit, capacity // ACTORS) for _ in range(ACTORS)
        ]
        writers = [ray.remote(num_cpus=0)(Writer).remote(each, unit, width) for each in shards]
        sent = 0

        def run_round(seconds: float, at_least: int = 1) -> float:
            nonlocal sent
            acts = ray.get([writer.act.remote(seconds, at_least) for writer in writers])
            rows, began, ended = zip(*acts, strict=True)
            sent += sum(rows)
            if (added := sum(ray.get([shard.audit.remote() for shard in shards]))) != sent:
                raise Corrupt(f"the writers sent {sent} rows, and the buffers took {added}")
            return float(sum(rows) / (max(ended) - min(began)))

        run_round(0, capacity // ACTORS)
        yield run_round
