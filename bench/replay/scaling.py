"""Our own buffers at several sizes, with priorities on, and with their streams interleaved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from time import perf_counter
from typing import Any

import numpy as np

import rbcore
from bench.harness import Corrupt, seconds_per_call
from bench.replay.memory import resident_bytes
from bench.replay.rows import PLACES, Columns, Numbers, require_equal, singles
from bench.replay.steps import GAMMA, N_STEP

PERIOD = 10_000  # rows repeat after this many; it divides by every number of streams
BATCH, WINDOWS, LENGTH = 256, 32, 8


class Subject:
    """A full buffer, in which each row is a function of its id. Each measure is a method."""

    buffer: Any

    def __init__(self, capacity: int, streams: int) -> None:
        self.capacity, self.streams = capacity, streams
        self._random = np.random.default_rng(0)
        self._period = self.rows(np.arange(PERIOD))
        self._added = 0
        self._deleted = np.full(capacity, False)  # by id % capacity
        self._before = resident_bytes()
        self.buffer = self._create()
        while self._added < capacity:
            self._extend()
        self.check()

    def rows(self, ids: Numbers) -> Columns:
        place = (ids % PERIOD).astype(np.float32)[..., None]
        return {
            "obs": place + PLACES[:17],
            "action": place + PLACES[17:23],
            "reward": (ids % PERIOD).astype(np.float32),
            "env": ids % self.streams,
        }

    def _create(self) -> Any:
        raise NotImplementedError

    def _add_columns(self, columns: Columns) -> None:
        raise NotImplementedError

    def _add_rows(self, rows: list[dict[str, Any]]) -> None:
        raise NotImplementedError

    def check(self) -> None:
        raise NotImplementedError

    def add(self, seconds: float) -> float:
        rows = singles(self._period)

        def add_period() -> None:
            self._add_rows(rows)
            self._added += PERIOD

        return seconds_per_call(add_period, seconds) / PERIOD

    def sample(self, seconds: float) -> float:
        return seconds_per_call(partial(self.buffer.sample, BATCH), seconds)

    def update_priorities(self, seconds: float) -> float:
        # So many different ids that the cache cannot hold their part of a large tree.
        batches = cycle(list(self._held_ids((2000, BATCH))))
        update, priorities = self.buffer.update_priorities, self._random.uniform(0.5, 2, BATCH)
        return seconds_per_call(lambda: update(next(batches), priorities), seconds)

    def delete(self, seconds: float) -> float:
        """Time the deletion of rows from all over the buffer. New rows keep it nearly full."""
        times, end = [], perf_counter() + seconds
        while perf_counter() < end:
            ids = np.unique(self._held_ids(8 * BATCH))
            ids = self._random.permutation(ids[~self._deleted[ids % self.capacity]])[: 4 * BATCH]
            batches, held, start = ids.reshape(4, BATCH), len(self.buffer), perf_counter()
            for batch in batches:
                self.buffer.delete(batch)
            times.append((perf_counter() - start) / len(batches))
            if len(self.buffer) != held - len(ids):
                raise Corrupt("a deleted row is still held")
            self._deleted[ids % self.capacity] = True
            self._extend()
        return float(np.mean(times))

    def memory(self, seconds: float) -> float:
        return (resident_bytes() - self._before) / self.capacity

    def _extend(self) -> None:
        self._add_columns(self._period)
        self._deleted[self._added % self.capacity :][:PERIOD] = False
        self._added += PERIOD

    def _held_ids(self, shape: int | tuple[int, int]) -> Numbers:
        return self._random.integers(self._added - self.capacity, self._added, shape)

    def _require_held(self, ids: Numbers) -> None:
        if ids.min() < self._added - self.capacity or self._deleted[ids % self.capacity].any():
            raise Corrupt("a row that has gone was drawn")
        if self.buffer.stale_updates:
            raise Corrupt("a row that is held counted as gone")


class Groups(Subject):
    """A `ReplayBuffer`. It has drawn windows, so every call also keeps its groups in order."""

    def _create(self) -> Any:
        return rbcore.ReplayBuffer(self.capacity, sampler=rbcore.Prioritized(), seed=0)

    def _add_columns(self, columns: Columns) -> None:
        self.buffer.extend(columns)

    def _add_rows(self, rows: list[dict[str, Any]]) -> None:
        add = self.buffer.add
        for row in rows:
            add(row)

    def sample_windows(self, seconds: float) -> float:
        return seconds_per_call(self._windows, seconds)

    def _windows(self) -> Any:
        return self.buffer.sample_windows(WINDOWS, length=LENGTH, by="env")

    def check(self) -> None:
        batch, windows = self.buffer.sample(BATCH), self._windows()
        self._require_held(batch.ids)
        require_equal(batch, self.rows(batch.ids))
        places = windows["reward"].astype(np.int64)
        require_equal(windows, self.rows(places))
        gaps = np.diff(places) % PERIOD
        if np.any(gaps % self.streams if self._deleted.any() else gaps != self.streams):
            raise Corrupt("a window is not consecutive within one group")


class Streams(Subject):
    """A `TransitionBuffer` with n-step returns, whose episodes never end."""

    def rows(self, ids: Numbers) -> Columns:
        never = np.zeros(len(ids), bool)
        following = super().rows(ids + self.streams)["obs"]
        return {**super().rows(ids), "next_obs": following, "terminated": never, "truncated": never}

    def _create(self) -> Any:
        return rbcore.TransitionBuffer(
            self.capacity, n_step=N_STEP, gamma=GAMMA, sampler=rbcore.Prioritized(), seed=0
        )

    def _add_columns(self, columns: Columns) -> None:
        self.buffer.extend(columns, stream=columns["env"])

    def _add_rows(self, rows: list[dict[str, Any]]) -> None:
        add = self.buffer.add
        for row in rows:
            add(row, stream=row["env"])

    def check(self) -> None:
        batch = self.buffer.sample(BATCH)
        self._require_held(batch.ids)
        first = super().rows(batch.ids)
        ahead = batch.ids[:, None] + np.arange(N_STEP) * self.streams
        arrived = ahead < self._added
        summed = {
            "reward": (ahead % PERIOD * arrived) @ GAMMA ** np.arange(N_STEP),
            "discount": GAMMA ** arrived.sum(1),
            "next_obs": super().rows(batch.ids + arrived.sum(1) * self.streams)["obs"],
        }
        require_equal(batch, {**first, **summed})


@contextmanager
def measure(
    kind: str, operation: str, capacity: int, streams: int
) -> Iterator[Callable[[float], float]]:
    subject = {"groups": Groups, "streams": Streams}[kind](capacity, streams)

    def run_round(seconds: float) -> float:
        figure: float = getattr(subject, operation)(seconds)
        subject.check()
        return figure

    yield run_round
