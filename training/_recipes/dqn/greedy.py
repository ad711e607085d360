"""The Q-network's greedy policy in NumPy, and the episodes that evaluate it."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from training._recipes.dqn.environment import Env, Task
from training._recipes.dqn.variant import EpisodeScorer

# A feature that had hardly varied yet would otherwise swamp the network when it does.
OBSERVATION_CLIP = 10.0

_FIRST_ROUND = 4
_ROUND = 16  # episodes side by side, which share each forward pass


class GreedyPolicy:
    """Maps one observation to the action of the highest value.

    `weights` is the state dict of a `QNetwork`, as arrays that nobody changes afterwards.
    """

    def __init__(self, weights: Mapping[str, NDArray[Any]]) -> None:
        self._mean = weights["obs_mean"]
        self._deviation = weights["obs_deviation"]
        self._first_action = int(weights["first_action"])
        depth = sum(key.endswith(".bias") for key in weights)
        *self._hidden, self._head = (
            (weights[f"layers.{index}.weight"].T, weights[f"layers.{index}.bias"])
            for index in range(depth)
        )

    def __call__(self, observation: ArrayLike) -> int:
        vector = np.asarray(observation, dtype=np.float32)
        if vector.shape != self._mean.shape:
            raise ValueError(
                f"the observation has shape {vector.shape}, "
                f"but this policy takes one of shape {self._mean.shape}."
            )
        return int(self.actions(vector))

    def actions(self, observations: NDArray[np.float32]) -> NDArray[np.intp]:
        """Return the best action for each observation along the last axis."""
        best: NDArray[np.intp] = self._outputs(observations)[..., 1:].argmax(axis=-1)
        return best + self._first_action

    def _outputs(self, observations: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the state's value, followed by each action's advantage."""
        scaled = (observations - self._mean) / self._deviation
        features = np.minimum(np.maximum(scaled, -OBSERVATION_CLIP), OBSERVATION_CLIP)
        for weight, bias in self._hidden:
            features = np.maximum(features @ weight + bias, 0)
        weight, bias = self._head
        outputs: NDArray[np.float32] = features @ weight + bias
        return outputs


class Evaluator(EpisodeScorer):
    """Every episode that it plays has a seed of its own."""

    def __init__(self, task: Task, rng: np.random.Generator) -> None:
        super().__init__()
        self._task = task
        self._rng = rng
        self._envs: list[Env] = []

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
        while len(self._envs) < size:
            self._envs.append(self.enter_context(self._task.make_env()))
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
