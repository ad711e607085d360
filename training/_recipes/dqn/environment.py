"""Gymnasium environments as the recipe needs them: vectors in, action numbers out."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from training._errors import InputError
from training._recipes.dqn.settings import DQNSettings

Env = gymnasium.Env[Any, Any]

_FALLBACK_EPISODE_STEPS = 1000


@dataclass(frozen=True)
class Task:
    """What the recipe knows about an environment."""

    env_id: str
    observation_size: int
    actions: int
    first_action: int
    max_episode_steps: int
    goal: float | None

    def make_env(self) -> Env:
        with warnings.catch_warnings():
            # `inspect_task` has shown these once; every actor would repeat them.
            warnings.simplefilter("ignore")
            return gymnasium.make(
                self.env_id, max_episode_steps=self.max_episode_steps, disable_env_checker=True
            )


def inspect_task(settings: DQNSettings) -> Task:
    """Make the environment once, and raise `InputError` unless the recipe can learn it."""
    with _make(settings.env) as env:
        observations, actions, spec = env.observation_space, env.action_space, env.spec
    if not isinstance(actions, Discrete):
        kind = "continuous actions" if isinstance(actions, Box) else "the action space"
        raise InputError(
            f"environment {settings.env!r} has {kind} {actions}, but DQN picks one of a few "
            "discrete actions. Choose an environment with a Discrete action space."
        )
    if not isinstance(observations, Box) or len(observations.shape) != 1:
        raise InputError(
            f"environment {settings.env!r} observes {observations}, but this recipe needs a "
            "vector. Choose an environment whose observation space is a one-dimensional Box."
        )
    assert spec is not None  # `gymnasium.make` always sets it
    limit = settings.max_episode_steps
    if limit == "auto":
        limit = spec.max_episode_steps or _FALLBACK_EPISODE_STEPS
    goal = spec.reward_threshold if settings.goal == "auto" else settings.goal
    return Task(
        env_id=settings.env,
        observation_size=observations.shape[0],
        actions=int(actions.n),
        first_action=int(actions.start),
        max_episode_steps=limit,
        goal=None if goal is None else float(goal),
    )


def transitions(
    env: Env, choose: Callable[[Any], int], rng: np.random.Generator, dtype: type
) -> Iterator[dict[str, Any]]:
    """Generate a row for each step, for ever.

    Observations are copied, because some environments write each into the same array.
    """
    obs: Any = np.array(env.reset(seed=int(rng.integers(2**31)))[0], dtype)
    while True:
        action = choose(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        next_obs = np.array(next_obs, dtype)
        yield {
            "obs": obs,
            "action": action,
            "reward": float(reward),
            "next_obs": next_obs,
            "terminated": bool(terminated),
            "truncated": bool(truncated),
        }
        obs = np.array(env.reset()[0], dtype) if terminated or truncated else next_obs


def _make(env_id: str) -> Env:
    # Gymnasium warns before it refuses an old version, and a refusal should be one line.
    with warnings.catch_warnings(record=True) as caught:
        try:
            env = gymnasium.make(env_id)
        except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
            raise InputError(f"cannot make environment {env_id!r}: {error}") from None
    for warning in caught:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    return env
