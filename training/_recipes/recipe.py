"""What the command line and a recipe promise each other."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from training._recipes.settings import as_mapping

S = TypeVar("S")


class Progress(Protocol):
    def __call__(self, done: int, total: int, figures: Mapping[str, float]) -> None:
        """Show that `done` of at most `total` steps are behind us."""


@dataclass(frozen=True)
class Run(Generic[S]):
    """One use of a recipe."""

    recipe: str
    settings: S
    folder: Path
    resume: bool
    progress: Progress

    @property
    def config(self) -> dict[str, Any]:
        """What the run folder keeps, and `aionet train` accepts as a settings file."""
        return {"recipe": self.recipe, **as_mapping(self.settings)}


@dataclass(frozen=True)
class Outcome:
    """The figures of the result line, and whether the run met its goal."""

    figures: Mapping[str, object]
    succeeded: bool


@dataclass(frozen=True)
class Recipe(Generic[S]):
    """A way to train something. Its module loads quickly: heavy imports wait for the calls."""

    defaults: S
    train: Callable[[Run[S]], Awaitable[Outcome]]
    # Takes the settings, the run folder, the number of episodes and a seed; gives figures.
    evaluate: Callable[[S, Path, int, int | None], Mapping[str, object]]
    # Takes a checkpoint's contents, and gives what `load_policy` returns.
    policy: Callable[[Mapping[str, Any]], Callable[[Any], int]]
