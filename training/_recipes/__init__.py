"""The recipes behind `aionet train`, and the policies that their runs leave."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from training._errors import CheckpointError

if TYPE_CHECKING:
    from training._recipes.recipe import Recipe

# To add a recipe, write a module that has a `RECIPE`, and list it here.
RECIPES = {
    "cartpole": "training._recipes.cartpole",
    "atari": "training._recipes.atari",
    "go": "training._recipes.go",
    "clicks": "training._recipes.clicks",
}


def load_recipe(name: str) -> "Recipe[Any]":
    recipe: Recipe[Any] = importlib.import_module(RECIPES[name]).RECIPE
    return recipe


def load_policy(run_dir: str | os.PathLike[str]) -> Callable[[Any], int]:
    """Return a function from one observation to the greedy action of a run's best policy.

    A run that ended before its first evaluation has no best policy, and gives its last.

    Raises:
        CheckpointError: `aionet train` has left no sound checkpoint in `run_dir`.
    """
    checkpoint = read_best_checkpoint(Path(run_dir))
    recipe = checkpoint.get("config", {}).get("recipe")
    if recipe not in RECIPES:
        raise CheckpointError(
            f"{os.fspath(run_dir)!r} holds a run that `aionet train` did not make, so its model "
            "is unknown. Build the model, and load the checkpoint's model_state_dict into it."
        )
    return load_recipe(recipe).policy(checkpoint)


def read_best_checkpoint(run_dir: Path) -> dict[str, Any]:
    from training._folder.checkpoint import read_checkpoint

    for name in ("checkpoint_best.pth", "checkpoint_last.pth"):
        if (run_dir / name).exists():
            return read_checkpoint(run_dir / name)
    raise CheckpointError(
        f"{str(run_dir)!r} holds no checkpoint. Give the run folder of `aionet train`."
    )
