"""Environments with continuous actions, for ids that begin with this module's name."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box

# Not a vector, not float32, far from [-1, 1], and one value has no choice.
ODD = Box(np.array([[10, -0.3], [5, 0]]), np.array([[30, -0.1], [5, 1]]), dtype=np.float64)


class Aim(gymnasium.Env):
    """An episode is one step. The observation says how far up its range each action should be."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, actions):
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.uniform(0.1, 0.9, 1).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        space = self.action_space
        assert action in space
        reach = space.high - space.low
        miss = (action - space.low - self.obs[0] * reach) / np.where(reach, reach, 1)
        return self.obs.copy(), -10 * float(np.abs(miss).sum()), True, False, {}


for name, actions in {
    "Aim-v0": ODD,
    "Unbounded-v0": Box(0, np.inf, (2,)),
    "Whole-v0": Box(0, 5, (2,), np.int64),
}.items():
    gymnasium.register(name, Aim, kwargs={"actions": actions}, disable_env_checker=True)
