"""Whole episodes, which come back as n-step transitions or as stacks of frames."""

from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from bench.replay.rows import EPISODE_ROWS, PLACES, Columns, Numbers, Rows, require_equal

N_STEP = 3
GAMMA = 0.5  # keeps the sums exact in float32
STACK = 4
FRAME = (84, 84)
ATARI_EPISODE_ROWS = 1000


class Steps(Rows):
    """Steps whose `action` starts with their number. Every episode ends by termination.

    Near an episode's ends, the peers give wrong observations by design: they keep no final one,
    or overwrite the oldest stacks. Unless `exact`, the steps there are not compared.
    """

    episode_rows: int

    def __init__(self, schema: str, capacity: int, *, exact: bool) -> None:
        super().__init__(schema, capacity)
        self._exact = exact

    def expected(self, numbers: Numbers) -> Columns:
        raise NotImplementedError

    def check(self, batch: Columns, size: int) -> Numbers:
        numbers = self._numbers(batch["action"].reshape(size, -1)[:, 0], size)
        inner = self._exact | ((numbers + STACK) % self.episode_rows >= 2 * STACK)
        require_equal({k: v[inner] for k, v in batch.items()}, self.expected(numbers[inner]))
        return numbers


class VectorSteps(Steps):
    episode_rows = EPISODE_ROWS

    def make(self, start: int, stop: int) -> Columns:
        numbers = np.arange(start, stop)
        done = numbers % EPISODE_ROWS == EPISODE_ROWS - 1
        return {**self._transitions(numbers, 1), "done": done}

    def expected(self, numbers: Numbers) -> Columns:
        return self._transitions(numbers, N_STEP)

    def _transitions(self, numbers: Numbers, most: int) -> Columns:
        left = EPISODE_ROWS - numbers % EPISODE_ROWS
        states = numbers + numbers // EPISODE_ROWS  # leaves room for each final observation
        reward = sum(GAMMA**k * ((numbers + k) % 97) * (k < left) for k in range(most))
        columns = {
            "obs": states.astype(np.float32)[:, None] + PLACES[:17],
            "action": numbers.astype(np.float32)[:, None] + PLACES[:6],
            "reward": np.asarray(reward, np.float32),
            "next_obs": (states + np.minimum(left, most)).astype(np.float32)[:, None] + PLACES[:17],
        }
        return columns if most == 1 else {**columns, "discount": GAMMA**most * (left > most)}


class AtariSteps(Steps):
    """Observations are stacks, oldest frame first. A library may keep only the last frame."""

    episode_rows = ATARI_EPISODE_ROWS

    def make(self, start: int, stop: int) -> Columns:
        """Return one whole episode. Its stacks are views, so each frame is in memory once."""
        assert stop - start == self.episode_rows
        numbers, first = np.arange(start, stop), start + start // self.episode_rows
        film = frames(first + np.arange(1 - STACK, self.episode_rows + 1).clip(0))
        stacks = np.moveaxis(sliding_window_view(film, STACK, axis=0, writeable=True), -1, 1)
        return {
            "obs": stacks[:-1],
            "action": numbers,
            "reward": (numbers % 97).astype(np.float32),
            "next_obs": stacks[1:],
            "done": numbers == stop - 1,
        }

    def expected(self, numbers: Numbers) -> Columns:
        episode, place = np.divmod(numbers[:, None], self.episode_rows)
        film = frames(episode * (self.episode_rows + 1) + (place + np.arange(1 - STACK, 2)).clip(0))
        return {
            "obs": film[:, :-1],
            "reward": numbers % 97,
            "next_obs": film[:, 1:],
            "discount": GAMMA * (place < self.episode_rows - 1),
        }


def frames(states: Numbers) -> NDArray[np.uint8]:
    """Return noise, with each frame's own number in its last bytes."""
    film: NDArray[np.uint8] = _noise()[states % len(_noise())]
    film[..., -1, -8:] = states[..., None].view(np.uint8)
    return film


@cache
def _noise() -> NDArray[Any]:
    return np.random.default_rng(0).integers(256, size=(61, *FRAME), dtype=np.uint8)
