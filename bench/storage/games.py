"""Real Atari steps from random play, which are recorded once and kept for later runs."""

import fcntl
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.journal.disk import FILES
from bench.replay.rows import CHUNK_ROWS, Columns, Numbers, Rows, require_equal
from bench.replay.steps import GAMMA, STACK


class Game(Rows):
    """`recorded` steps of one game, repeated until they fill `capacity`.

    A step's `action` is its number. Every episode ends by termination, the last where it is cut.
    """

    def __init__(self, name: str, recorded: int, capacity: int) -> None:
        self._film, self._done = _recording(name, recorded)
        # Each episode has one frame more than it has steps.
        episode: Numbers = np.cumsum(self._done) - self._done
        self._frame = np.arange(recorded) + episode
        self._first = self._frame[np.searchsorted(episode, episode)]
        super().__init__(name, capacity)

    def make(self, start: int, stop: int) -> Columns:
        """Return steps with single frames."""
        numbers = np.arange(start, stop)
        place = numbers % len(self._done)
        return {
            "obs": self._film[self._frame[place]],
            "action": numbers,
            "reward": (numbers % 97).astype(np.float32),
            "next_obs": self._film[self._frame[place] + 1],
            "terminated": self._done[place],
            "truncated": np.zeros(len(numbers), bool),
        }

    def stacked(self) -> Iterator[Columns]:
        """Yield the transitions that fill a buffer which does not stack frames itself."""
        for start in range(0, self.capacity, CHUNK_ROWS):
            yield self.expected(np.arange(start, start + CHUNK_ROWS))

    def expected(self, numbers: Numbers) -> Columns:
        place = numbers[:, None] % len(self._done)
        shown = np.maximum(self._frame[place] + np.arange(1 - STACK, 2), self._first[place])
        film = self._film[shown]
        return {
            "obs": film[:, :-1],
            "action": numbers,
            "reward": (numbers % 97).astype(np.float32),
            "next_obs": film[:, 1:],
            "discount": np.where(self._done[place[:, 0]], 0, GAMMA).astype(np.float32),
        }

    def check(self, batch: Columns, size: int) -> Numbers:
        numbers = self._numbers(batch["action"], size)
        require_equal(batch, self.expected(numbers))
        return numbers


def _recording(name: str, steps: int) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Return the frames, and whether each step ends its episode."""
    FILES.mkdir(parents=True, exist_ok=True)
    path = FILES / f"{name}-{steps}.npz"
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # All contenders set up at once.
        if not path.exists():
            draft = path.with_suffix(".draft.npz")
            np.savez_compressed(draft, **_play(name, steps))
            draft.rename(path)
    with np.load(path) as saved:
        return saved["film"], saved["done"]


def _play(name: str, steps: int) -> dict[str, Any]:
    gymnasium = importlib.import_module("gymnasium")
    env = gymnasium.make(f"ale_py:ALE/{name}-v5", frameskip=1, obs_type="grayscale")
    with gymnasium.wrappers.AtariPreprocessing(env) as env:
        film, done = [env.reset(seed=0)[0]], []
        for action in np.random.default_rng(0).integers(env.action_space.n, size=steps):
            frame, _, terminated, truncated, _ = env.step(action)
            film.append(frame)
            done.append(terminated or truncated)
            if done[-1]:
                film.append(env.reset()[0])
    done[-1] = True
    return {"film": np.stack(film), "done": np.array(done)}
