"""What the command line and a recipe promise each other."""

import asyncio
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from training._errors import RankError
from training._recipes.ranks import Place
from training._recipes.settings import as_mapping

if TYPE_CHECKING:
    from training._epochs.runner import EpochRunner
    from training._events import RunResult

S = TypeVar("S")

# Schedulers commonly kill 30 seconds after SIGTERM, and a replay buffer has to be saved too.
_SUSPEND_SECONDS = 20.0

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
    is_preempted: Callable[[], bool] = lambda: False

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

    async def train(self, runner: "EpochRunner") -> "RunResult":
        """Await the run. When the command is pre-empted, cancelling this suspends the run first."""
        from aionet._internal import to_the_end

        running = asyncio.create_task(runner.run())
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError:
            try:
                if self.is_preempted():
                    with self.saving():
                        runner.suspend()
                        await asyncio.wait([running], timeout=_SUSPEND_SECONDS)
            finally:
                running.cancel()
                await to_the_end(running)
            raise
        if (result := running.result()).suspended:
            raise RankError("another rank was told to end. The run is saved: go on with --resume.")
        return result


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
    def policy(self, checkpoint: Mapping[str, Any]) -> Callable[[Any], Any]:
        """Return what `load_policy` does."""
