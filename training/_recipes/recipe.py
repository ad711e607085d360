"""What the command line and a recipe promise each other."""

import ssl
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Protocol, TypeVar

from training._recipes.ranks import Place
from training._recipes.settings import as_mapping

if TYPE_CHECKING:
    from rbcore.service import ReplayClient

S = TypeVar("S")


class ShowProgress(Protocol):
    def __call__(self, done: int, total: int, figures: Mapping[str, float]) -> None:
        """Show that `done` of at most `total` steps are behind us."""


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


@dataclass(frozen=True)
class Outcome:
    """The figures of the result line, and whether the run met its goal."""

    figures: Mapping[str, object]
    succeeded: bool


class Actor(Protocol):
    @property
    def steps(self) -> int:
        """How many steps it has played."""

    @property
    def max_pending_rows(self) -> int: ...

    async def run(self, client: "ReplayClient") -> NoReturn:
        """Play and write until cancelled. Raises what the client raises."""


@dataclass(frozen=True)
class Acting(Generic[S]):
    """How to be an actor in a recipe's run."""

    # Takes the settings, a seed, and how many steps of exploring lie behind.
    make: Callable[[S, int, int], Actor]
    # The modules of the user's own that these settings have an actor import.
    imports: Callable[[S], list[str]]


@dataclass(frozen=True)
class Recipe(Generic[S]):
    """A way to train something. Its module loads quickly: heavy imports wait for the calls."""

    defaults: S
    train: Callable[[RecipeRun[S]], Awaitable[Outcome]]
    # Takes the settings, the run folder, the number of episodes and a seed; gives figures.
    evaluate: Callable[[S, Path, int, int | None], Mapping[str, object]]
    # Takes a checkpoint's contents, and gives what `load_policy` returns.
    policy: Callable[[Mapping[str, Any]], Callable[[Any], int]]
    acting: Acting[S] | None = None
