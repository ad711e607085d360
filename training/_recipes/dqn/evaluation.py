"""Plays fresh episodes with the greedy policy."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np

from training._recipes.dqn.environment import Env, Task, inspect_task
from training._recipes.dqn.greedy import GreedyPolicy
from training._recipes.dqn.settings import DQNSettings
from training._recipes.policy import read_best_checkpoint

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


def checkpoint_policy(checkpoint: Mapping[str, Any]) -> GreedyPolicy:
    state = checkpoint["model_state_dict"].items()
    online = {key.removeprefix("online."): value for key, value in state if "online." in key}
    return GreedyPolicy({key: value.numpy() for key, value in online.items()})


def best_policy(run_dir: Path) -> GreedyPolicy:
    return checkpoint_policy(read_best_checkpoint(run_dir))


def evaluate_run(
    settings: DQNSettings, run_dir: Path, episodes: int, seed: int | None
) -> dict[str, object]:
    task = inspect_task(settings)
    with Evaluator(task, np.random.default_rng(seed)) as evaluator:
        returns = evaluator.play(best_policy(run_dir), episodes)
    mean = fmean(returns)
    reached = None if task.goal is None else mean >= task.goal
    return {
        "env": settings.env,
        "eval_return": mean,
        "goal": task.goal,
        "goal_reached": reached,
        "episodes": episodes,
        "min_return": min(returns),
        "max_return": max(returns),
    }
