"""A recipe that is one file: ours, or a user's copy."""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, Self

from training._errors import InputError
from training._recipes import read_best_checkpoint
from training._recipes.recipe import Outcome, Recipe, RecipeRun
from training._recipes.settings import Settings

_COPY_MODULE = "aionet_recipe"


@dataclass(frozen=True)
class FileRecipe(Recipe[Any]):
    """`name` ends in ".py" for a copy. It is only ever shown, and `path` comes from the user."""

    module: ModuleType
    name: str
    path: Path | None = None

    @classmethod
    def of(cls, module: ModuleType, name: str, path: Path | None = None) -> Self:
        kind = getattr(module, "Settings", None)
        if not (inspect.isclass(kind) and issubclass(kind, Settings)):
            raise _lacks(name, "a class Settings that extends training.recipes.Settings")
        if set(vars(kind).get("__annotations__", ())) - kind.__dataclass_fields__.keys():
            raise _lacks(name, "@dataclass(frozen=True) on its Settings")
        for function in "train", "act":
            if not inspect.iscoroutinefunction(getattr(module, function, None)):
                raise _lacks(name, f"`async def {function}`")
        return cls(kind(), module, name, path)

    @classmethod
    def from_copy(cls, path: Path) -> Self:
        """Run the file, whose mistakes raise as they would in any script."""
        if not path.is_file() or path.suffix != ".py":
            raise InputError(f"{str(path)!r} is no Python file. `aionet new` writes a recipe.")
        spec = importlib.util.spec_from_file_location(_COPY_MODULE, path.absolute())
        assert spec is not None
        assert spec.loader is not None
        # Dataclasses and pickles look their module up.
        module = sys.modules[_COPY_MODULE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return cls.of(module, path.name, path.absolute())

    @property
    def digest(self) -> str:
        """Tells two copies apart. It is empty for a recipe of this package."""
        return "" if self.path is None else hashlib.sha256(self.path.read_bytes()).hexdigest()

    async def train(self, run: RecipeRun[Any]) -> Outcome:
        from training._recipes.hosting import with_security_required
        from training._recipes.run import Run

        given = Run(with_security_required(run), self)
        try:
            figures = await self.module.train(given) or {}
        except MemoryError as error:
            if given._actors is not None:
                raise
            raise InputError(f"these settings do not fit in memory: {error}") from None
        return Outcome(figures, succeeded=figures.get("goal_reached") in (None, True))

    def evaluate(
        self, settings: Any, run_dir: Path, episodes: int, seed: int | None
    ) -> Mapping[str, object]:
        state = read_best_checkpoint(run_dir)["model_state_dict"]
        figures: Mapping[str, object] = self._part("evaluate")(settings, state, episodes, seed)
        return figures

    def policy(self, checkpoint: Mapping[str, Any]) -> Callable[[Any], Any]:
        policy: Callable[[Any], Any] = self._part("policy")(checkpoint["model_state_dict"])
        return policy

    def _part(self, function: str) -> Any:
        if not callable(found := getattr(self.module, function, None)):
            raise _lacks(self.name, f"a function `{function}`")
        return found


def passes_through_copy(traceback: TracebackType | None) -> bool:
    while traceback and traceback.tb_frame.f_globals.get("__name__") != _COPY_MODULE:
        traceback = traceback.tb_next
    return traceback is not None


def _lacks(name: str, part: str) -> InputError:
    return InputError(f"the recipe {name!r} needs {part}. `aionet new` writes one to compare with.")
