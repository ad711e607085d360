"""`aionet eval`"""

import argparse
from pathlib import Path

from training._cli.choice import CONFIG_FILE, add_copy_option, load_copy, stored_choice
from training._cli.output import print_result
from training._errors import InputError, whole_number
from training._recipes import load_recipe

SUMMARY = "score the best policy of a run on fresh episodes"
DESCRIPTION = """\
Score the best policy of a run of `aionet train` on fresh episodes, and print
the figures as one line of JSON. A clicks run, or a run of your own EpochRunner,
has no episodes to play: use `aionet report` for those.
"""
EXAMPLES = """\
examples:
  aionet eval runs/cartpole-1
  aionet eval runs/go-1 --episodes 400 --seed 0
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="made by `aionet train`")
    parser.add_argument(
        "--episodes", type=int, default=100, metavar="N", help="how many to play (default: 100)"
    )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="play the same episodes each time (default: random)"
    )
    add_copy_option(parser, "the recipe's file, if the run is of a copy")


def execute(arguments: argparse.Namespace) -> int:
    run_dir, episodes = arguments.run_dir, whole_number("--episodes", arguments.episodes, least=1)
    seed = None if arguments.seed is None else whole_number("--seed", arguments.seed, least=0)
    if not (run_dir / CONFIG_FILE).exists():
        raise InputError(f"{str(run_dir)!r} holds no run. Give the run folder of `aionet train`.")
    copy = load_copy(arguments)
    choice = stored_choice(
        run_dir,
        "To score it, build its model and load a checkpoint's model_state_dict into it. "
        "`aionet report` draws its curves.",
        copy,
    )
    print_result(load_recipe(choice.name, copy).evaluate(choice.settings, run_dir, episodes, seed))
    return 0
