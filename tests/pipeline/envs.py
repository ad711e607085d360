"""Environments whose right answers are known, for `--set env=tests.pipeline.envs:NAME`."""

import os
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

START, A1, A2, B1, B2 = range(5)
GAMMA = 0.8

# The first action picks a lane, and the later ones change nothing, so n-step returns are
# unbiased however the actors explore. Lane A terminates, showing a valuable state as it does.
# Lane B goes round for ever, and only the time limit ends it.
MOVES = {  # state: (next state, reward, terminated)
    A1: (A2, -2.0, False),
    A2: (B1, 1.0, True),
    B1: (B2, 2.0, False),
    B2: (B1, 0.0, False),
}
_B1 = 2 / (1 - GAMMA**2)
_A1 = -2 + GAMMA * 1
CHAIN_VALUES = np.array(
    [[GAMMA * _A1, GAMMA * _B1], [_A1] * 2, [1.0] * 2, [_B1] * 2, [GAMMA * _B1] * 2]
)


class Chain(gymnasium.Env):
    """Writes every observation into one array, and numbers its actions from 3."""

    observation_space = Box(0, 1, (5,))
    action_space = Discrete(2, start=3)

    def __init__(self):
        self._obs = np.zeros(5, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._enter(START), {}

    def step(self, action):
        first_move = ({3: A1, 4: B1}[action], 0.0, False)
        state, reward, terminated = MOVES.get(self._state, first_move)
        return self._enter(state), reward, terminated, False, {}

    def _enter(self, state):
        self._state = state
        self._obs[:] = np.arange(5) == state
        return self._obs


class Numbered(gymnasium.Env):
    """Shows its process and its count of steps, and pays for both the count and the action."""

    observation_space = Box(0, np.inf, (2,))
    action_space = Discrete(4)
    _count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        reward = self._count + action / 4
        self._count += 1
        return self._observe(), reward, self._count % 7 == 0, False, {}

    def _observe(self):
        return np.array([os.getpid(), self._count], np.float32)


class Stuck(Chain):
    """In the kind of process that STUCK_IN names, a step leaves a mark and never returns."""

    def step(self, action):
        if os.environ["STUCK_IN"] == ("learner" if "torch" in sys.modules else "actor"):
            Path(f"stuck-{os.getpid()}").touch()
            threading.Event().wait()
        return super().step(action)


gymnasium.register("Stuck-v0", Stuck, max_episode_steps=5)
gymnasium.register("Chain-v0", Chain, max_episode_steps=5)
gymnasium.register("Numbered-v0", Numbered, max_episode_steps=5)
