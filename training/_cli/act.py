"""`aionet act`"""

import argparse
import time

from training._cli import interrupts
from training._cli.credentials import add_client_options, client_context, read_token
from training._cli.output import print_result
from training._recipes.errors import InputError

_GRACE_SECONDS = 1.5


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "join a run of `aionet train` as one more actor, from any machine"
    parser = commands.add_parser("act", help=summary, description=summary)
    parser.add_argument("address", metavar="ADDRESS", help="the run's, as tcp://host:port")
    parser.add_argument(
        "--allow-import",
        action="append",
        default=[],
        metavar="MODULE",
        help="let the run's settings import this module of yours; may be repeated",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=30.0,
        metavar="SECONDS",
        help="how long to wait for the server, at the start and after losing it (default: 30)",
    )
    add_client_options(parser)
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> int:
    from training._cli.progress import Display
    from training._recipes.guest import Guest

    started = time.monotonic()
    if not 0 < arguments.timeout <= 10**9:
        raise InputError(f"--timeout must be above 0 and finite, not {arguments.timeout:g}.")
    guest = Guest(
        arguments.address,
        allowed_imports=arguments.allow_import,
        timeout=arguments.timeout,
        token=read_token(arguments.token_file),
        ssl=client_context(arguments),
    )
    with Display(bar=False):
        figures = interrupts.run(guest.act, _GRACE_SECONDS)
    print_result({**figures, "seconds": round(time.monotonic() - started, 2)})
    return 0
