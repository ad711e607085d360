"""The recipes behind `aionet train`, and the policies that their runs leave."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from training._errors import CheckpointError, InputError

if TYPE_CHECKING:
    from training._recipes.recipe import Recipe
    from training._recipes.recipe_file import FileRecipe

# To add a recipe, write one file (docs/reference/recipe-file.md), or a package with a `RECIPE`.
RECIPES = {
    "cartpole": "training._recipes.cartpole",
    "atari": "training._recipes.atari",
    "sac": "training._recipes.sac",
    "grpo": "training._recipes.grpo",
    "go": "training._recipes.go",
    "clicks": "training._recipes.clicks",
}
COPYABLE = [name for name in RECIPES if name not in ("go", "clicks")]


def is_copy(name: object) -> bool:
    return isinstance(name, str) and name.endswith(".py")


def load_recipe(name: str, copy: "FileRecipe | None" = None) -> "Recipe[Any]":
    """`name` may come from a server or a run folder, so it never finds a user's file."""
    from training._recipes.recipe_file import FileRecipe

    if is_copy(name):
        if copy is None:
            raise InputError(
                f"this run is of the copied recipe {name[:100]!r}, and no code is taken from a "
                "run. Name your own copy of that file with recipe= in addition."
            )
        return copy
    if copy is not None:
        raise InputError(
            f"this run is of the recipe {name!r}, and not of a copy such as {copy.name!r}."
        )
    module = importlib.import_module(RECIPES[name])
    return FileRecipe.of(module, name) if name in COPYABLE else module.RECIPE


def load_policy(
    run_dir: str | os.PathLike[str], *, recipe: str | os.PathLike[str] | None = None
) -> Callable[[Any], Any]:
    """Return a function from one observation to the greedy action of a run's best policy.

    A run that ended before its first evaluation has no best policy, and gives its last.

    Args:
        run_dir: the run's folder.
        recipe: the recipe's file, if the run is of a copy from `aionet new`. It is executed.

    Raises:
        CheckpointError: `aionet train` has left no sound checkpoint in `run_dir`.
        ValueError: `recipe` is missing for a copy, or is no recipe.
    """
    from training._recipes.recipe_file import FileRecipe

    checkpoint = read_best_checkpoint(Path(run_dir))
    name = checkpoint.get("config", {}).get("recipe")
    if not (name in RECIPES or is_copy(name)):
        raise CheckpointError(
            f"{os.fspath(run_dir)!r} holds a run that `aionet train` did not make, so its model "
            "is unknown. Build the model, and load the checkpoint's model_state_dict into it."
        )
    copy = None if recipe is None else FileRecipe.from_copy(Path(recipe))
    return load_recipe(name, copy).policy(checkpoint)


def read_best_checkpoint(run_dir: Path) -> dict[str, Any]:
    from training._folder.checkpoint import read_checkpoint

    for name in ("checkpoint_best.pth", "checkpoint_last.pth"):
        if (run_dir / name).exists():
            return read_checkpoint(run_dir / name)
    raise CheckpointError(
        f"{str(run_dir)!r} holds no checkpoint. Give the run folder of `aionet train`."
    )
