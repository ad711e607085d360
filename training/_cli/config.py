"""`aionet config`"""

import argparse

import tomli_w

from training._cli.choice import add_recipe_arguments, choose, load_copy
from training._recipes.settings import as_toml

SUMMARY = "print a recipe's settings as TOML"
DESCRIPTION = """\
Print every setting of a recipe as TOML, each with its meaning, to edit and pass
to `aionet train`. For a server's file, see `aionet serve --help`.
"""
EXAMPLES = """\
examples:
  aionet config cartpole --set env=Acrobot-v1 > mine.toml
  aionet train mine.toml
"""

add_arguments = add_recipe_arguments


def execute(arguments: argparse.Namespace) -> int:
    choice = choose(arguments.recipe, arguments.assignments, copy=load_copy(arguments))
    print(tomli_w.dumps({"recipe": choice.name}), as_toml(choice.settings), sep="\n", end="")
    return 0
