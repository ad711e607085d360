"""What one kind of DQN supplies. The pipeline, the actors and the learner are the same for all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rbcore._internal import ArrayBuffer

if TYPE_CHECKING:
    import torch

    from training._recipes.dqn.model import QModel

Weights = Mapping[str, NDArray[Any]]
Policy = Callable[[Any], int]


class Judge(Protocol):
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
    def judge(self, rng: np.random.Generator) -> AbstractContextManager[Judge]: ...

    @abstractmethod
    def make_model(self) -> "QModel":
        """Only the learner calls this, after seeding torch."""

    @abstractmethod
    def make_optimizer(self, model: "QModel") -> "torch.optim.Optimizer": ...

    def beta(self, updates: int) -> float:
        """The exponent of the importance weights, for a buffer with priorities."""
        return 0.4
