"""Parses the arguments, runs the command, and turns its failures into exit statuses."""

import argparse
import sys
from collections.abc import Sequence

from training._cli import act, config, convert_slots, evaluate, report, serve, status, train
from training._cli.options import CommandParser
from training._cli.output import print_error
from training._errors import InputError, NonFiniteError, RunFailed, SetupError

# Each has `add_parser(commands)`, which sets `execute` to a function from the arguments to the
# exit status. They keep heavy imports inside that function, so that `--help` is instant.
_COMMANDS = (train, serve, act, status, evaluate, report, config, convert_slots)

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
  130 ended by Ctrl-C, 143 ended by SIGTERM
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
    except (InputError, SetupError) as error:
        print_error(error)
        return 2
    except (RunFailed, NonFiniteError, OSError, MemoryError) as error:
        print_error(error)
        return 1
    return exit_status


def _build_parser() -> argparse.ArgumentParser:
    parser = CommandParser(prog="aionet", description=_DESCRIPTION, epilog=_EPILOG)
    parser.add_argument("--version", action="store_true", help="show the release and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in _COMMANDS:
        command.add_parser(commands)
    return parser
