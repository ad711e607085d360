"""`aionet config`"""

import argparse

import tomli_w

from training._cli.choice import add_recipe_arguments, choose
from training._cli.options import Commands
from training._recipes.settings import as_toml

_DESCRIPTION = """\
Print every setting of a recipe as TOML, each with its meaning, to edit and pass
to `aionet train`. For a server's file, see `aionet serve --help`.
"""
_EXAMPLES = """\
examples:
  aionet config cartpole --set env=Acrobot-v1 > mine.toml
  aionet train mine.toml
"""


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "config",
        help="print a recipe's settings as TOML",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    add_recipe_arguments(parser)
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> int:
    choice = choose(arguments.recipe, arguments.assignments)
    print(tomli_w.dumps({"recipe": choice.name}), as_toml(choice.settings), sep="\n", end="")
    return 0
