"""`aionet config`"""

import argparse

import tomli_w

from training._cli.choice import add_recipe_arguments, choose
from training._recipes.settings import as_toml


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "print a recipe's settings as TOML, to edit and pass to `aionet train`"
    parser = commands.add_parser("config", help=summary, description=summary)
    add_recipe_arguments(parser)
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> int:
    choice = choose(arguments.recipe, arguments.assignments)
    print(tomli_w.dumps({"recipe": choice.name}), as_toml(choice.settings), sep="\n", end="")
    return 0
