"""What the command line and a recipe promise each other."""

import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from training._recipes.ranks import Place
from training._recipes.settings import as_mapping

S = TypeVar("S")

ShowProgress = Callable[[int, int, Mapping[str, float]], None]
"""Takes the steps that are done, the most that there will be, and the latest figures."""


@dataclass(frozen=True)
class Security:
    """What guards a run's server. It is never stored."""

    token: str | None = field(default=None, repr=False)
    context: ssl.SSLContext | None = None
    certificate: Path | None = None  # that of `context`, for the run's own actors to trust
    token_file: Path | None = None  # None if the token is the environment's


@dataclass(frozen=True)
class RecipeRun(Generic[S]):
    """One use of a recipe. Only the first rank may touch `folder`."""

    recipe: str
    settings: S
    folder: Path
    resume: bool
    progress: ShowProgress
    place: Place = field(default_factory=Place)
    security: Security = Security()
    # An interrupted command waits for such a block, however long it takes.
    saving: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def config(self) -> dict[str, Any]:
        """What the run folder keeps, and `aionet train` accepts as a settings file."""
        return {"recipe": self.recipe, **as_mapping(self.settings)}

    @property
    def runner_options(self) -> dict[str, Any]:
        """For the run's `EpochRunner`. The command has a progress line of its own."""
        return {
            "run_dir": self.folder,
            "resume": self.resume,
            "config": self.config,
            "progress": False,
        }


@dataclass(frozen=True)
class Outcome:
    """The figures of the result line, and whether the run met its goal."""

    figures: Mapping[str, object]
    succeeded: bool


@dataclass(frozen=True)
class Recipe(ABC, Generic[S]):
    """A way to train something. Its module loads quickly: heavy imports wait for the calls."""

    defaults: S

    @abstractmethod
    async def train(self, run: RecipeRun[S]) -> Outcome: ...

    @abstractmethod
    def evaluate(
        self, settings: S, run_dir: Path, episodes: int, seed: int | None
    ) -> Mapping[str, object]:
        """Return the figures of `aionet eval`."""

    @abstractmethod
    def policy(self, checkpoint: Mapping[str, Any]) -> Callable[[Any], int]:
        """Return what `load_policy` does."""
