"""The variant for vector observations. Its actors never import torch."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import rbcore
from training._recipes.dqn.environment import inspect_task
from training._recipes.dqn.greedy import Evaluator, GreedyPolicy
from training._recipes.dqn.settings import DQNSettings
from training._recipes.dqn.variant import Policy, Variant, Weights

if TYPE_CHECKING:
    import torch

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
            obs = _own(env.reset(seed=int(rng.integers(2**31)))[0])
            while True:
                action = choose(obs)
                seen, reward, terminated, truncated, _ = env.step(action)
                next_obs = _own(seen)
                yield {
                    "obs": obs,
                    "action": action,
                    "reward": float(reward),
                    "next_obs": next_obs,
                    "terminated": bool(terminated),
                    "truncated": bool(truncated),
                }
                obs = _own(env.reset()[0]) if terminated or truncated else next_obs

    @staticmethod
    def policy(weights: Weights) -> GreedyPolicy:
        return GreedyPolicy(weights)

    def scorer(self, rng: np.random.Generator) -> Evaluator:
        return Evaluator(self._task, rng)

    def make_model(self) -> "QModel":
        from training._recipes.dqn.model import DQN

        return DQN(self._task, self._settings)

    def make_optimizer(self, model: "QModel") -> "torch.optim.Optimizer":
        import torch

        rate = self._settings.learning_rate
        return torch.optim.Adam(model.online.parameters(), lr=rate, fused=True)


def _own(obs: Any) -> NDArray[np.float32]:
    # Some environments write every observation into the same array.
    return np.array(obs, dtype=np.float32)
