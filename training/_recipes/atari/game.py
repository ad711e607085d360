"""An Atari game with the standard preprocessing, played for experience or for a score."""

import importlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit

from training._distribution import missing
from training._errors import InputError
from training._recipes.atari.settings import FRAME_SHAPE, FRAME_STACK, AtariSettings
from training._recipes.dqn.environment import Env
from training._recipes.dqn.variant import Policy


def make_game(settings: AtariSettings) -> Env:
    """Return an environment that observes the last four frames, and pays the game's own score."""
    _load_emulator()
    try:
        spec = gymnasium.spec(settings.env)
    except gymnasium.error.Error as error:
        raise InputError(f"cannot make environment {settings.env!r}: {error}") from None
    if not str(spec.entry_point).startswith("ale_py."):
        raise InputError(
            f"environment {settings.env!r} is not an Atari game. Choose one such as "
            "'ALE/Breakout-v5', or use the cartpole recipe for vector observations."
        )
    # The wrapper skips frames itself, because it needs the last two of each four.
    env: Env = gymnasium.make(spec, frameskip=1, obs_type="grayscale", disable_env_checker=True)
    can_idle = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
    env = AtariPreprocessing(env, noop_max=30 if can_idle else 0, screen_size=FRAME_SHAPE[0])
    if settings.max_episode_steps != "auto":
        env = TimeLimit(env, settings.max_episode_steps)
    return FrameStackObservation(env, FRAME_STACK)


def _load_emulator() -> None:
    try:
        emulator = importlib.import_module("ale_py")  # which registers the games
        importlib.import_module("cv2")
    except ImportError as error:
        raise InputError(f"{error}: {missing('atari', 'the atari recipe')}") from None
    emulator.ALEInterface.setLoggerMode(emulator.LoggerMode.Error)  # or it prints a banner


def experience(env: Env, choose: Policy, seed: int) -> Iterator[dict[str, Any]]:
    """Generate a row for each step. It holds single frames, which the buffer stacks again."""
    stack, _ = env.reset(seed=seed)
    while True:
        action = choose(stack)
        next_stack, reward, terminated, truncated, _ = env.step(action)
        yield {
            "obs": stack[-1],
            "action": action,
            # Only the sign is learnt from, so that one learning rate suits every game.
            "reward": float(np.sign(float(reward))),
            "next_obs": next_stack[-1],
            "terminated": bool(terminated),
            "truncated": bool(truncated),
        }
        stack = env.reset()[0] if terminated or truncated else next_stack


class Referee:
    """Scores whole games, each from a seed of its own."""

    def __init__(self, settings: AtariSettings, rng: np.random.Generator) -> None:
        self._settings = settings
        self._rng = rng

    def play(self, policy: Policy, episodes: int) -> list[float]:
        # An emulator that was kept until the process ends would print a report of leaks.
        with make_game(self._settings) as env:
            scores = [self._score(env, policy) for _ in range(episodes)]
        return scores  # noqa: RET504

    def screen(self, policy: Policy, limit: int, *, goal: float, best: float) -> list[float]:
        """Play them all: the limit is small, and one game says little."""
        return self.play(policy, limit)

    def _score(self, env: Env, policy: Policy) -> float:
        stack, _ = env.reset(seed=int(self._rng.integers(2**31)))
        score, over = 0.0, False
        while not over:
            stack, reward, terminated, truncated, _ = env.step(policy(stack))
            score += float(reward)
            over = terminated or truncated
        return score
