"""The variant for vector observations. Its actors never import torch."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np

import rbcore
from training._recipes.dqn.environment import inspect_task, transitions
from training._recipes.dqn.greedy import Evaluator, GreedyPolicy
from training._recipes.dqn.settings import DQNSettings
from training._recipes.dqn.variant import Policy, Variant, Weights

if TYPE_CHECKING:
    from training._recipes.dqn.model import QModel


class Vectors(Variant):
    def __init__(self, settings: DQNSettings) -> None:
        self._settings = settings
        self._task = task = inspect_task(settings)
        self.goal = task.goal
        self.actions = range(task.first_action, task.first_action + task.actions)

    def make_buffer(self, seed: int) -> rbcore.TransitionBuffer:
        return rbcore.TransitionBuffer(
            self._settings.capacity,
            n_step=self._settings.n_step,
            gamma=self._settings.gamma,
            schema={"obs": ("float32", (self._task.observation_size,)), "action": ("int64", ())},
            seed=seed,
        )

    def play(self, choose: Policy, rng: np.random.Generator) -> Generator[dict[str, Any]]:
        with self._task.make_env() as env:
            yield from transitions(env, choose, rng, np.float32)

    @staticmethod
    def policy(weights: Weights) -> GreedyPolicy:
        return GreedyPolicy(weights)

    def scorer(self, rng: np.random.Generator) -> Evaluator:
        return Evaluator(self._task, rng)

    def make_model(self) -> "QModel":
        from training._recipes.dqn.model import DQN

        return DQN(self._task, self._settings)
