"""Plays fresh episodes with the greedy policy."""

from statistics import fmean
from typing import Self

import numpy as np

from training._recipes.dqn.environment import Env, Task
from training._recipes.dqn.greedy import GreedyPolicy

_FIRST_ROUND = 4
_ROUND = 16  # episodes side by side, which share each forward pass


class Evaluator:
    """Every episode that it plays has a seed of its own."""

    def __init__(self, task: Task, rng: np.random.Generator) -> None:
        self._task = task
        self._rng = rng
        self._envs: list[Env] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for env in self._envs:
            env.close()

    def play(self, policy: GreedyPolicy, episodes: int) -> list[float]:
        """Return the return of each episode."""
        returns: list[float] = []
        while len(returns) < episodes:
            returns += self._play_round(policy, min(_ROUND, episodes - len(returns)))
        return returns

    def screen(self, policy: GreedyPolicy, limit: int, *, goal: float, best: float) -> list[float]:
        """Play `limit` episodes, but give up as soon as their mean is under `goal`."""
        returns = self.play(policy, min(_FIRST_ROUND, limit))
        # A few lucky episodes should not displace the best policy.
        promising = fmean(returns) > best
        while len(returns) < limit and (promising or fmean(returns) >= goal):
            returns += self.play(policy, min(_ROUND, limit - len(returns)))
            promising = False
        return returns

    def _play_round(self, policy: GreedyPolicy, size: int) -> list[float]:
        self._envs += (self._task.make_env() for _ in range(size - len(self._envs)))
        observations = np.empty((size, self._task.observation_size), np.float32)
        for index in range(size):
            observations[index], _ = self._envs[index].reset(seed=int(self._rng.integers(2**31)))
        returns = [0.0] * size
        playing = set(range(size))
        while playing:
            actions = policy.actions(observations).tolist()
            for index in tuple(playing):
                obs, reward, terminated, truncated, _ = self._envs[index].step(actions[index])
                observations[index] = obs
                returns[index] += float(reward)
                if terminated or truncated:
                    playing.remove(index)
        return returns
