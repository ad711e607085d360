"""Parses the arguments, runs the command, and turns its failures into exit statuses."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from training._cli import act, config, convert_slots, evaluate, report, serve, status, train
from training._cli.output import print_error
from training._errors import NonFiniteError, SetupError
from training._recipes.errors import InputError, RunFailed

# Each has `add_parser(commands)`, which sets `execute` to a function from the arguments to the
# exit status. They keep heavy imports inside that function, so that `--help` is instant.
_COMMANDS = (train, serve, act, status, evaluate, report, config, convert_slots)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def dispatch(argv: Sequence[str] | None) -> int:
    try:
        arguments = _build_parser().parse_args(argv)
        exit_status: int = arguments.execute(arguments)
    except (InputError, SetupError) as error:
        print_error(error)
        return 2
    except (RunFailed, NonFiniteError, OSError, MemoryError) as error:
        print_error(error)
        return 1
    return exit_status


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="aionet",
        description="Train models from experience that actors stream into a replay buffer.",
        epilog="Exit status: 0 done, 1 failed or goal missed, 2 wrong usage or input, "
        "130 interrupted.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(commands)
    return parser
