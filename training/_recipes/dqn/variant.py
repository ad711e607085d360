"""What one kind of DQN supplies, and the policy and score that follow from it.

The pipeline, the actors and the learner are the same for all kinds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rbcore._internal import ArrayBuffer
from training._recipes import read_best_checkpoint

if TYPE_CHECKING:
    import torch

    from training._recipes.dqn.model import QModel

Weights = Mapping[str, NDArray[Any]]
Policy = Callable[[Any], int]

_ONLINE = "online."


class EpisodeScorer(Protocol):
    """Plays fresh episodes with a policy from `Variant.policy`, and gives their returns."""

    def play(self, policy: Any, episodes: int) -> list[float]: ...

    def screen(self, policy: Any, limit: int, *, goal: float, best: float) -> list[float]:
        """Play from one episode to `limit`. Only all `limit` can end the run."""


class Variant(ABC):
    """Each process makes one from the settings, which raises `InputError` if they are no use."""

    goal: float | None
    actions: range

    @abstractmethod
    def make_buffer(self, seed: int) -> ArrayBuffer: ...

    @abstractmethod
    def play(self, choose: Policy, rng: np.random.Generator) -> Generator[Mapping[str, Any]]:
        """Generate a row for each step, for ever. `choose` explores, or asks the newest policy."""

    @staticmethod
    @abstractmethod
    def policy(weights: Weights) -> Policy:
        """Return the greedy policy of `QModel.weights()`, whose arrays nobody else changes."""

    @abstractmethod
    def scorer(self, rng: np.random.Generator) -> AbstractContextManager[EpisodeScorer]: ...

    @abstractmethod
    def make_model(self) -> "QModel":
        """Only the learner calls this, after seeding torch."""

    @abstractmethod
    def make_optimizer(self, model: "QModel") -> "torch.optim.Optimizer": ...

    def beta(self, updates: int) -> float:
        """The exponent of the importance weights, for a buffer with priorities."""
        return 0.4


def checkpoint_policy(variant: Variant | type[Variant], checkpoint: Mapping[str, Any]) -> Policy:
    state = checkpoint["model_state_dict"]
    keys = (key for key in state if key.startswith(_ONLINE))
    return variant.policy({key.removeprefix(_ONLINE): state[key].numpy() for key in keys})


def best_policy(variant: Variant, run_dir: Path) -> Policy:
    return checkpoint_policy(variant, read_best_checkpoint(run_dir))


def evaluate_run(
    variant: Variant, run_dir: Path, episodes: int, seed: int | None
) -> dict[str, object]:
    with variant.scorer(np.random.default_rng(seed)) as scorer:
        returns = scorer.play(best_policy(variant, run_dir), episodes)
    mean = fmean(returns)
    return {
        "eval_return": mean,
        "goal": variant.goal,
        "goal_reached": None if variant.goal is None else mean >= variant.goal,
        "episodes": episodes,
        "min_return": min(returns),
        "max_return": max(returns),
    }
