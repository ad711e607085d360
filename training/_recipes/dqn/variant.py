"""What one kind of DQN supplies, and the policy and score that follow from it.

The pipeline, the actors and the learner are the same for all kinds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import rbcore
from training._recipes import read_best_checkpoint

if TYPE_CHECKING:
    from training._recipes.dqn.model import QModel

Weights = Mapping[str, NDArray[Any]]
Policy = Callable[[Any], int]

_ONLINE = "online."


class EpisodeScorer(ExitStack, ABC):
    """Plays fresh episodes with a policy from `Variant.policy`, and gives their returns."""

    @abstractmethod
    def play(self, policy: Any, episodes: int) -> list[float]: ...

    def screen(self, policy: Any, limit: int, *, goal: float, best: float) -> list[float]:
        """Play from one episode to `limit`. Only all `limit` can end the run."""
        return self.play(policy, limit)


class Variant(ABC):
    """Each process makes one from the settings, which raises `InputError` if they are no use."""

    goal: float | None
    actions: range

    @abstractmethod
    def __init__(self, settings: Any) -> None: ...

    @abstractmethod
    def make_buffer(self, seed: int) -> rbcore.TransitionBuffer: ...

    @abstractmethod
    def play(self, choose: Policy, rng: np.random.Generator) -> Generator[Mapping[str, Any]]:
        """Generate a row for each step, for ever. `choose` explores, or asks the newest policy."""

    @staticmethod
    @abstractmethod
    def policy(weights: Weights) -> Policy:
        """Return the greedy policy of `QModel.weights()`, whose arrays nobody else changes."""

    @abstractmethod
    def scorer(self, rng: np.random.Generator) -> EpisodeScorer: ...

    @abstractmethod
    def make_model(self) -> "QModel":
        """Only the learner calls this, after seeding torch."""

    def beta(self, updates: int) -> float:
        """The exponent of the importance weights, for a buffer with priorities."""
        return 0.4

    @classmethod
    def stored_policy(cls, checkpoint: Mapping[str, Any]) -> Policy:
        state = checkpoint["model_state_dict"]
        keys = (key for key in state if key.startswith(_ONLINE))
        return cls.policy({key.removeprefix(_ONLINE): state[key].numpy() for key in keys})

    def evaluate(self, run_dir: Path, episodes: int, seed: int | None) -> dict[str, object]:
        with self.scorer(np.random.default_rng(seed)) as scorer:
            returns = scorer.play(self.stored_policy(read_best_checkpoint(run_dir)), episodes)
        mean = fmean(returns)
        return {
            "eval_return": mean,
            "goal": self.goal,
            "goal_reached": None if self.goal is None else mean >= self.goal,
            "episodes": episodes,
            "min_return": min(returns),
            "max_return": max(returns),
        }
