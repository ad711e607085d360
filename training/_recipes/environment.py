"""A Gymnasium environment as the recipes use it: rows for actors, and returns for evaluation."""

import importlib
import warnings
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any, Literal, Self

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from training._distribution import missing
from training._errors import InputError

Env = gymnasium.Env[Any, Any]
Policy = Callable[[Any], Any]

ROUND = 16  # episodes side by side, which share each call of the policy
_FALLBACK_EPISODE_STEPS = 1000
_NEEDS = {
    "cartpole": "a vector of observations and Discrete actions",
    "sac": "a vector of observations and continuous actions in a Box",
    "atari": "a game of ale-py, such as 'ALE/Breakout-v5'",
}


class Environment:
    """Makes as many copies of an environment as it needs, and closes them when its block ends.

    Observations are float32 arrays, or uint8 for images.

    Args:
        name: a Gymnasium id, or "module:id" to import its module first.
        like: "cartpole", "sac" or "atari", to refuse what that recipe could not learn.
        goal: the mean return that solves it. "auto" is its `reward_threshold`.
        max_steps: where episodes are truncated. "auto" is its own limit, or 1000.
        make: returns one copy, in place of `gymnasium.make`. `max_steps` is then its job.

    Raises:
        InputError: it cannot be made, or is not `like` that. The error names the recipe that fits.
        ValueError: `like` is none of those names.
    """

    def __init__(
        self,
        name: str,
        *,
        like: str | None = None,
        goal: float | Literal["auto"] | None = "auto",
        max_steps: int | Literal["auto"] = "auto",
        make: Callable[[], Env] | None = None,
    ) -> None:
        if like not in (None, *_NEEDS):
            raise ValueError(f"like must be None or one of {', '.join(_NEEDS)}, not {like!r}.")
        with _first_copy(name, like) as env:
            _check_fit(name, env, like)
        assert env.spec is not None  # `gymnasium.make` always sets it
        if max_steps == "auto":
            max_steps = env.spec.max_episode_steps or _FALLBACK_EPISODE_STEPS
        goal = env.spec.reward_threshold if goal == "auto" else goal
        self.name = name
        self.goal = None if goal is None else float(goal)
        self._make = make or (lambda: _another_copy(name, max_steps))
        self._copies: list[Env] = []
        if make is not None:
            env = self._copy(0)
        self.observation_space: Any = env.observation_space
        self.action_space: Any = env.action_space
        is_image = (
            env.observation_space.dtype == np.uint8 and len(env.observation_space.shape or ()) > 1
        )
        self._dtype = np.uint8 if is_image else np.float32

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        while self._copies:
            self._copies.pop().close()

    def steps(self, choose: Policy, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
        """Play for ever, and yield each step as a row for a `TransitionBuffer`.

        It raises only what `choose` or the environment raises.

        Args:
            choose: from one observation to an action.
            rng: gives the first episode its seed.
        """
        # Observations are copied, because some environments write each into the same array.
        obs: Any = np.array(self._copy(0).reset(seed=_seed(rng))[0], self._dtype)
        copies = self._copies  # A traceback that keeps this frame must not keep a closed copy.
        while True:
            action = choose(obs)
            next_obs, reward, terminated, truncated, _ = copies[0].step(action)
            next_obs = np.array(next_obs, self._dtype)
            yield {
                "obs": obs,
                "action": action,
                "reward": float(reward),
                "next_obs": next_obs,
                "terminated": bool(terminated),
                "truncated": bool(truncated),
            }
            is_over = terminated or truncated
            obs = np.array(copies[0].reset()[0], self._dtype) if is_over else next_obs

    def play(self, policy: Policy, episodes: int, rng: np.random.Generator) -> list[float]:
        """Return the undiscounted return of each of so many fresh episodes.

        It blocks, and plays up to 16 side by side. What the policy or the environment raises
        passes through.

        Args:
            policy: from a batch of observations to their actions.
            episodes: how many to play.
            rng: gives each its seed.

        Raises:
            ValueError: `policy` did not return one action for each observation.
        """
        returns: list[float] = []
        while len(returns) < episodes:
            returns += self._play_round(policy, min(ROUND, episodes - len(returns)), rng)
        return returns

    def evaluate(self, policy: Policy, episodes: int, seed: int | None) -> dict[str, object]:
        """Play fresh episodes, and return the figures that `aionet eval` prints.

        It blocks and raises as `play` does.

        Args:
            policy, episodes: as for `play`.
            seed: the same seed gives the same episodes, and None gives new ones.

        Returns:
            `env`, `eval_return`, `goal`, `goal_reached`, `episodes`, `min_return` and `max_return`.
        """
        returns = self.play(policy, episodes, np.random.default_rng(seed))
        return {
            **verdict(self, fmean(returns)),
            "episodes": episodes,
            "min_return": min(returns),
            "max_return": max(returns),
        }

    def _copy(self, index: int) -> Env:
        while len(self._copies) <= index:
            self._copies.append(self._make())
        return self._copies[index]

    def _play_round(self, policy: Policy, size: int, rng: np.random.Generator) -> list[float]:
        firsts = [self._copy(index).reset(seed=_seed(rng))[0] for index in range(size)]
        observations = np.array(firsts, self._dtype)
        returns, playing = [0.0] * size, list(range(size))
        while playing:
            for index, action in zip(playing.copy(), policy(observations[playing]), strict=True):
                observations[index], reward, *ends, _ = self._copies[index].step(action)
                returns[index] += float(reward)
                if any(ends):
                    playing.remove(index)
        return returns


def verdict(env: Environment, mean: float) -> dict[str, Any]:
    reached = None if env.goal is None else mean >= env.goal
    return {"env": env.name, "eval_return": mean, "goal": env.goal, "goal_reached": reached}


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


def _first_copy(name: str, like: str | None) -> Env:
    if like not in (None, "atari") and name.startswith("ALE/"):
        raise _misfit(name, "is an Atari game", like, "atari")
    if like == "atari":
        _load_emulator()
    # Gymnasium warns before it refuses an old version, and a refusal should be one line.
    with warnings.catch_warnings(record=True) as caught:
        try:
            env = gymnasium.make(name)
        except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
            raise InputError(f"cannot make environment {name!r}: {error}") from None
    for warning in caught:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    return env


def _another_copy(name: str, max_steps: int) -> Env:
    with warnings.catch_warnings(action="ignore"):  # The first has shown them.
        return gymnasium.make(name, max_episode_steps=max_steps, disable_env_checker=True)


def _load_emulator() -> None:
    try:
        emulator = importlib.import_module("ale_py")  # which registers the games
        importlib.import_module("cv2")
    except ImportError as error:
        raise InputError(f"{error}: {missing('atari', 'the atari recipe')}") from None
    emulator.ALEInterface.setLoggerMode(emulator.LoggerMode.Error)  # or it prints a banner


def _check_fit(name: str, env: Env, like: str | None) -> None:
    observations, actions, fits = env.observation_space, env.action_space, None
    if isinstance(observations, Box) and len(observations.shape) == 1:
        kinds = {"cartpole": Discrete, "sac": Box}
        fits = next((recipe for recipe, kind in kinds.items() if isinstance(actions, kind)), None)
    elif env.spec and str(env.spec.entry_point).startswith("ale_py."):
        fits = "atari"
    if like == "atari" != fits:
        raise _misfit(name, "is not an Atari game", like, fits)
    if like not in (None, fits):
        kind = "continuous actions" if isinstance(actions, Box) else "the actions"
        raise _misfit(name, f"observes {observations} and has {kind} {actions}", like, fits)


def _misfit(name: str, fact: str, like: Any, fits: str | None) -> InputError:
    fix = f"Use `aionet train {fits}`." if fits else "Wrap it, or change a copy from `aionet new`."
    return InputError(f"environment {name!r} {fact}, but this recipe needs {_NEEDS[like]}. {fix}")
