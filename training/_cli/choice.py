"""Turns a recipe's name or file, `--set` and a run's stored settings into one choice."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from training._errors import InputError, nearest
from training._recipes import RECIPES, is_copy, load_recipe
from training._recipes.ranks import Place
from training._recipes.recipe_file import FileRecipe
from training._recipes.settings import (
    apply,
    apply_assignments,
    as_mapping,
    check_resumable,
    read_toml,
)

CONFIG_FILE = "config.toml"
_DEFAULT_RECIPE = "cartpole"
_MACHINE_SETTINGS = ("address", "actors")


@dataclass(frozen=True)
class Choice:
    name: str
    settings: Any


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe",
        metavar="RECIPE",
        help=f"{', '.join(RECIPES)}, a FILE.py from `aionet new`, or a TOML file of settings",
    )
    add_copy_option(parser, "the copied recipe that a TOML file has settings for")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="assignments",
        metavar="KEY=VALUE",
        help="override a setting; may be repeated (`aionet config RECIPE` lists them all)",
    )


def add_copy_option(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--recipe", dest="copy", type=Path, metavar="FILE.py", help=meaning)


def load_copy(arguments: argparse.Namespace) -> FileRecipe | None:
    """Run the recipe's file that the user has named, if any."""
    path = arguments.copy
    if is_copy(named := getattr(arguments, "recipe", None)):
        if path is not None:
            raise InputError("--recipe is for a TOML file of settings. Name only one FILE.py.")
        path = Path(str(named))
    if path is None:
        return None
    # It may import its neighbours, as a script can. Coming last, they hide no package.
    sys.path.append(str(path.absolute().parent))
    return FileRecipe.from_copy(path)


def choose(
    recipe: str,
    assignments: list[str],
    stored: Choice | None = None,
    copy: FileRecipe | None = None,
) -> Choice:
    """Layer a file's settings and then `--set` over the stored ones, or over the defaults."""
    is_name = recipe in RECIPES or is_copy(recipe)
    name, values = (recipe, {}) if is_name else _read_file(_settings_path(recipe), copy)
    defaults = load_recipe(name, copy).defaults
    name = name if copy is None else copy.name
    if stored and stored.name != name:
        raise InputError(f"cannot resume a {stored.name!r} run with the recipe {name!r}.")
    settings = apply(stored.settings if stored else defaults, values, recipe)
    settings = apply_assignments(settings, assignments)
    if stored:
        check_resumable(stored.settings, settings)
    return Choice(name, settings)


def stored_choice(run_dir: Path, advice: str, copy: FileRecipe | None) -> Choice:
    """Return what the run in `run_dir` was last started with. `advice` is for a foreign run."""
    path = run_dir / CONFIG_FILE
    if "recipe" not in read_toml(path):
        raise InputError(f"{str(run_dir)!r} holds a run that `aionet train` did not make. {advice}")
    return choose(str(path), [], copy=copy)


def choose_with_ranks(
    place: Place,
    recipe: str,
    assignments: list[str],
    find_stored: Callable[[], Choice | None],
    copy: FileRecipe | None,
) -> Choice:
    """Choose on rank 0, which alone has the run folder, and hold the other ranks to its choice."""

    def first() -> tuple[str, dict[str, Any]]:
        choice = choose(recipe, assignments, find_stored(), copy)
        return choice.name, as_mapping(choice.settings)

    name, values = place.share("settings", first)
    agreed = Choice(name, apply(load_recipe(name, copy).defaults, values, "rank 0"))
    if not place.rank:
        return agreed
    own = choose(recipe, assignments, agreed, copy)
    for key, value in as_mapping(own.settings).items():
        if key not in _MACHINE_SETTINGS and value != values[key]:
            raise InputError(
                f"rank {place.rank} has {key} = {value!r}, but rank 0 has {values[key]!r}. "
                f"Only {' and '.join(_MACHINE_SETTINGS)} may differ between ranks."
            )
    return own


def _settings_path(recipe: str) -> Path:
    path = Path(recipe)
    if path.suffix.lower() == ".py":
        raise InputError(f"{recipe!r} must end in .py, in small letters. Rename it.")
    if path.suffix or len(path.parts) > 1 or path.is_file():
        return path
    raise InputError(f"unknown recipe {recipe!r}. {_recipes_hint(recipe)}")


def _read_file(path: Path, copy: FileRecipe | None) -> tuple[str, dict[str, Any]]:
    values = read_toml(path)
    if not values:
        raise InputError(f"{str(path)!r} holds no settings. `aionet config RECIPE` prints them.")
    if copy is None and "recipe" not in values:
        try:
            apply(load_recipe(_DEFAULT_RECIPE).defaults, values, str(path))
        except InputError as error:
            raise InputError(
                f'{error} The file has no line recipe = "NAME", so it is for {_DEFAULT_RECIPE}.'
            ) from None
    name = str(values.pop("recipe", _DEFAULT_RECIPE if copy is None else copy.name))
    if not (name in RECIPES or is_copy(name)):
        raise InputError(f"{path}: unknown recipe {name!r}. {_recipes_hint(name)}")
    return name, values


def _recipes_hint(name: str) -> str:
    if name in ("serve", "server"):
        return "For a server's settings, see `aionet serve --help`."
    guess = nearest(name, RECIPES)
    if guess:
        return f"Did you mean {guess!r}?"
    return f"Give {', '.join(RECIPES)}, or a TOML file of settings."
