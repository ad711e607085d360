"""`add` and `sample` as SB3's algorithms make them, for one environment, and the memory held."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import numpy as np
from gymnasium import spaces

from bench.harness import Corrupt, seconds_per_call
from bench.replay.memory import resident_bytes
from bench.replay.rows import require_equal
from bench.storage.games import Game

Rounds = Iterator[Callable[[float], float]]
Step = tuple[Any, ...]

RECORDED = 10_000
REPEATED = 200  # steps that are made beforehand, and added again and again


class Steps:
    """Vector steps, or those of an Atari game. A step's reward is its number."""

    def __init__(self, game: str | None, capacity: int) -> None:
        self._game = None if game is None else Game(game, min(capacity, RECORDED), capacity)
        self.spaces: tuple[Any, Any] = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(4)
        if game is None:
            self.spaces = spaces.Box(-1, 1, (17,)), spaces.Box(-1, 1, (6,))

    def columns(self, numbers: Any) -> dict[str, Any]:
        if self._game is not None:
            rows = self._game.expected(numbers)
            done, action = rows["discount"] == 0, numbers[:, None] % 4
            return {
                "obs": rows["obs"],
                "next_obs": rows["next_obs"],
                "action": action,
                "done": done,
            }
        obs = (numbers[:, None] + np.arange(17)).astype(np.float32)
        return {
            "obs": obs,
            "next_obs": obs + 1,
            "action": obs[:, :6],
            "done": numbers % 1000 == 999,
        }

    def calls(self, count: int) -> Iterator[Step]:
        for start in range(0, count, REPEATED):
            numbers = np.arange(start, min(start + REPEATED, count))
            obs, next_obs, action, done = self.columns(numbers).values()
            if self._game is not None:  # VecTransposeImage hands over views of channels-last arrays
                obs, next_obs = (
                    np.moveaxis(np.moveaxis(each, 1, 3).copy(), 3, 1) for each in (obs, next_obs)
                )
            columns = (obs, next_obs, action, numbers.astype(np.float32), done)
            for index in range(len(numbers)):
                yield *(each[index : index + 1] for each in columns), [{}]

    def check(self, buffer: Any) -> None:
        batch = buffer.sample(128)
        numbers = batch.rewards.numpy()[:, 0].astype(np.int64)
        if len(set(numbers)) < 32:
            raise Corrupt("few different rows are drawn")
        found = batch.observations, batch.next_observations, batch.actions, batch.dones[:, 0] > 0
        expected = self.columns(numbers)
        # With optimize_memory_usage, SB3 overwrites an episode's last observation.
        lossy = expected["done"] | (numbers == REPEATED - 1)
        kept = ~(lossy & buffer.optimize_memory_usage)
        require_equal(
            {name: column.numpy()[kept] for name, column in zip(expected, found, strict=True)},
            {name: column[kept] for name, column in expected.items()},
        )


def filled(kind: str, options: Mapping[str, Any], steps: Steps, capacity: int) -> Any:
    buffer = pkgutil.resolve_name(kind)(capacity, *steps.spaces, "cpu", **options)
    for call in steps.calls(capacity):
        buffer.add(*call)
    return buffer


@contextmanager
def timed(
    kind: str, options: Mapping[str, Any], game: str | None, capacity: int, batch_size: int | None
) -> Rounds:
    """Time `sample` on a full buffer, or without a `batch_size`, `add`."""
    steps = Steps(game, capacity)
    buffer = filled(kind, options, steps, capacity)
    calls = cycle(list(steps.calls(REPEATED)))

    def run_round(seconds: float) -> float:
        if batch_size is None:
            figure = seconds_per_call(lambda: buffer.add(*next(calls)), seconds)
        else:
            figure = seconds_per_call(lambda: buffer.sample(batch_size), seconds)
        steps.check(buffer)
        return figure

    yield run_round


@contextmanager
def memory(kind: str, options: Mapping[str, Any], game: str, capacity: int) -> Rounds:
    """Report the resident bytes that each step of a full buffer costs."""
    steps = Steps(game, capacity)
    steps.check(filled(kind, options, steps, REPEATED))  # which loads the libraries
    before = resident_bytes()
    buffer = filled(kind, options, steps, capacity)
    figure = (resident_bytes() - before) / capacity
    steps.check(buffer)
    yield lambda seconds: figure
