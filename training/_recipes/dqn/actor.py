"""An actor: plays with the newest weights, and streams each step to the server."""

import asyncio
from contextlib import closing
from typing import Any, NoReturn

import numpy as np

from aionet._internal import together
from rbcore.service import ReplayClient
from training._recipes.dqn.settings import TABLE, WEIGHTS, CommonSettings
from training._recipes.dqn.variant import Policy, Variant


class DQNActor:
    def __init__(self, settings: CommonSettings, variant: Variant, seed: int, explored: int):
        self.steps = 0
        self._settings = settings
        self._variant = variant
        self._explored = explored
        self._rng = np.random.default_rng(seed)
        self._policy: Policy | None = None

    async def run(self, client: ReplayClient) -> NoReturn:
        """Act until cancelled.

        Raises:
            aionet.PeerLost: the server has gone.
        """
        loops = [self._play(client), self._follow_weights(client)]
        await together(loops, until=asyncio.FIRST_COMPLETED)
        raise AssertionError("neither loop returns")

    async def _follow_weights(self, client: ReplayClient) -> NoReturn:
        version = 0
        while True:
            version, weights = await client.latest(WEIGHTS, newer_than=version)
            self._policy = self._variant.policy(weights)

    async def _play(self, client: ReplayClient) -> NoReturn:
        # A traceback may keep this frame, and must not keep the environment open with it.
        with closing(self._variant.play(self._choose, self._rng)) as rows:
            while True:
                await client.add(TABLE, next(rows))
                self.steps += 1

    def _choose(self, obs: Any) -> int:
        """Be epsilon-greedy, and wholly random until the first weights arrive."""
        fallen = min(1.0, (self._explored + self.steps) / self._settings.epsilon_steps)
        epsilon = 1 - fallen * (1 - self._settings.epsilon_final)
        if self._policy is None or self._rng.random() < epsilon:
            actions = self._variant.actions
            return actions[int(self._rng.integers(len(actions)))]
        return self._policy(obs)
