"""Atari's part in the DQN pipeline. Torch loads only when a network is first needed."""

from collections.abc import Generator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Discrete

import rbcore
from training._recipes.atari.game import Referee, experience, make_game
from training._recipes.atari.settings import FRAME_SHAPE, FRAME_STACK, AtariSettings
from training._recipes.dqn.variant import EpisodeScorer, Policy, Variant, Weights

if TYPE_CHECKING:
    import torch

    from training._recipes.dqn.model import QModel


class Atari(Variant):
    def __init__(self, settings: AtariSettings) -> None:
        self._settings = settings
        self.goal = None if settings.goal == "auto" else settings.goal
        with make_game(settings) as env:
            assert isinstance(env.action_space, Discrete)
            self.actions = range(int(env.action_space.n))

    def make_buffer(self, seed: int) -> rbcore.TransitionBuffer:
        settings = self._settings
        return rbcore.TransitionBuffer(
            settings.capacity,
            n_step=settings.n_step,
            gamma=settings.gamma,
            frame_stack=FRAME_STACK,
            sampler=rbcore.Prioritized(alpha=settings.alpha),
            schema={"obs": ("uint8", FRAME_SHAPE), "action": ("int64", ())},
            seed=seed,
        )

    def play(self, choose: Policy, rng: np.random.Generator) -> Generator[Mapping[str, Any]]:
        with make_game(self._settings) as env:
            yield from experience(env, choose, int(rng.integers(2**31)))

    @staticmethod
    def policy(weights: Weights) -> Policy:
        from training._recipes.atari.model import StackPolicy

        return StackPolicy(weights)

    def scorer(self, rng: np.random.Generator) -> AbstractContextManager[EpisodeScorer]:
        return nullcontext(Referee(self._settings, rng))

    def make_model(self) -> "QModel":
        import torch

        from training._recipes.atari.model import AtariModel

        torch.set_num_threads(self._settings.threads)
        return AtariModel(len(self.actions))

    def make_optimizer(self, model: "QModel") -> "torch.optim.Optimizer":
        import torch

        rate = self._settings.learning_rate
        return torch.optim.Adam(model.online.parameters(), lr=rate, eps=1.5e-4, fused=True)

    def beta(self, updates: int) -> float:
        settings = self._settings
        spent = min(1.0, updates * settings.steps_per_update / settings.max_env_steps)
        return settings.beta + spent * (1 - settings.beta)
