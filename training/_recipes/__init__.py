"""The recipes behind `aionet train`. To add one, write its module and list it here."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from training._recipes.recipe import Recipe

# Each module has a `RECIPE`.
RECIPES = {
    "cartpole": "training._recipes.cartpole",
    "atari": "training._recipes.atari",
    "go": "training._recipes.go",
    "clicks": "training._recipes.clicks",
}


def load_recipe(name: str) -> "Recipe[Any]":
    recipe: Recipe[Any] = importlib.import_module(RECIPES[name]).RECIPE
    return recipe
