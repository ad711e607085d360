"""Atari's part in the DQN pipeline. Torch loads only when a network is first needed."""

import importlib
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit

import rbcore
from training._distribution import missing
from training._errors import InputError
from training._recipes.atari.settings import FRAME_SHAPE, FRAME_STACK, AtariSettings
from training._recipes.dqn.environment import Env, transitions
from training._recipes.dqn.variant import EpisodeScorer, Policy, Variant, Weights

if TYPE_CHECKING:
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
            compress=["obs"],
            seed=seed,
        )

    def play(self, choose: Policy, rng: np.random.Generator) -> Generator[Mapping[str, Any]]:
        with make_game(self._settings) as env:
            for row in transitions(env, choose, rng, np.uint8):
                # A row holds single frames, which the buffer stacks again.
                frames = {key: row[key][-1] for key in ("obs", "next_obs")}
                # Only the sign is learnt from, so that one learning rate suits every game.
                yield {**row, **frames, "reward": float(np.sign(row["reward"]))}

    @staticmethod
    def policy(weights: Weights) -> Policy:
        from training._recipes.atari.model import StackPolicy

        return StackPolicy(weights)

    def scorer(self, rng: np.random.Generator) -> EpisodeScorer:
        return Referee(self._settings, rng)

    def make_model(self) -> "QModel":
        import torch

        from training._recipes.atari.model import AtariModel

        torch.set_num_threads(self._settings.threads)
        return AtariModel(len(self.actions))

    def beta(self, updates: int) -> float:
        settings = self._settings
        spent = min(1.0, updates * settings.steps_per_update / settings.max_env_steps)
        return settings.beta + spent * (1 - settings.beta)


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


class Referee(EpisodeScorer):
    """Scores whole games, each from a seed of its own. One says little, so it plays them all."""

    def __init__(self, settings: AtariSettings, rng: np.random.Generator) -> None:
        super().__init__()
        self._settings = settings
        self._rng = rng

    def play(self, policy: Policy, episodes: int) -> list[float]:
        # An emulator that was kept until the process ends would print a report of leaks.
        with make_game(self._settings) as env:
            scores = [self._score(env, policy) for _ in range(episodes)]
        return scores  # noqa: RET504

    def _score(self, env: Env, policy: Policy) -> float:
        stack, _ = env.reset(seed=int(self._rng.integers(2**31)))
        score, over = 0.0, False
        while not over:
            stack, reward, terminated, truncated, _ = env.step(policy(stack))
            score += float(reward)
            over = terminated or truncated
        return score
