"""Parses the arguments, runs the command, and turns its failures into exit statuses."""

import argparse
import sys
from collections.abc import Sequence

from training._cli import (
    act,
    config,
    convert_slots,
    evaluate,
    export,
    new,
    report,
    serve,
    status,
    train,
)
from training._cli.options import CommandParser
from training._cli.output import print_error
from training._errors import (
    CheckpointError,
    DataError,
    InputError,
    NonFiniteError,
    RankError,
    RunFailed,
    RunFolderError,
    SetupError,
)
from training._recipes.recipe_file import passes_through_copy

# Each has a `SUMMARY`, a `DESCRIPTION`, `EXAMPLES`, `add_arguments(parser)`, and `execute`, from
# the arguments to the exit status. Heavy imports stay inside that, so that `--help` is instant.
_COMMANDS = {
    "train": train,
    "new": new,
    "serve": serve,
    "act": act,
    "status": status,
    "eval": evaluate,
    "report": report,
    "export": export,
    "config": config,
    "convert-slots": convert_slots,
}

_WRONG_INPUT = (InputError, SetupError, DataError)
_FAILURES = (RunFailed, RankError, NonFiniteError, OSError, MemoryError)
_EXPLAINED = (InputError, CheckpointError, RunFolderError, RunFailed, RankError, NonFiniteError)

_DESCRIPTION = """\
Train models from experience that actors stream into a replay buffer.
`aionet COMMAND --help` explains each command.
"""
_EPILOG = """\
examples:
  aionet train cartpole
  aionet eval runs/cartpole-1

exit status:
  0 done, 1 failed or goal missed, 2 wrong usage or input,
  129 ended by SIGHUP, 130 ended by Ctrl-C, 143 ended by SIGTERM
"""


def dispatch(argv: Sequence[str] | None) -> int:
    parser = _build_parser()
    try:
        arguments = parser.parse_args(argv)
        if arguments.version:
            from training._distribution import release

            print(f"aionet {release()}")
            return 0
        if "execute" not in arguments:
            parser.print_help(sys.stderr)
            return 2
        exit_status: int = arguments.execute(arguments)
    except (*_WRONG_INPUT, *_FAILURES) as error:
        if not isinstance(error, _EXPLAINED) and passes_through_copy(error.__traceback__):
            raise  # It may be a mistake in the user's file, and the traceback shows where.
        print_error(error)
        return 2 if isinstance(error, _WRONG_INPUT) else 1
    return exit_status


def _build_parser() -> argparse.ArgumentParser:
    parser = CommandParser(prog="aionet", description=_DESCRIPTION, epilog=_EPILOG)
    parser.add_argument("--version", action="store_true", help="show the release and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        own = commands.add_parser(
            name, help=command.SUMMARY, description=command.DESCRIPTION, epilog=command.EXAMPLES
        )
        command.add_arguments(own)
        own.set_defaults(execute=command.execute)
    return parser
