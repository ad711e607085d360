"""`aionet act`"""

import argparse
import time

from training._cli import interrupts
from training._cli.choice import add_copy_option, load_copy
from training._cli.options import add_client_options, client_context, read_token, seconds
from training._cli.output import print_result

_GRACE_SECONDS = 1.5

SUMMARY = "join a run of `aionet train` as one more actor, from any machine"
DESCRIPTION = """\
Join a run of `aionet train` as one more actor, until that run is over. The run
sends its settings but no code, so this machine needs the same release of aionet,
the environment's packages, and the file of a copied recipe. The go and clicks
recipes take no actors.

The run prints its address as it starts, after "Actors join with". By default
that is a free port on 127.0.0.1, which other machines cannot reach: for them,
set the run's address, and give it a token.
"""
EXAMPLES = """\
examples:
  # on the learner's machine, 10.0.0.1
  aionet train cartpole --set address=tcp://0.0.0.0:7000 --token-file token
  # on any machine, once for each actor
  aionet act tcp://10.0.0.1:7000 --token-file token
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
        type=seconds,
        default=30.0,
        metavar="SECONDS",
        help="how long to wait for the server, at the start and after losing it (default: 30)",
    )
    add_copy_option(parser, "the recipe's file, if the run is of a copy")
    add_client_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    from training._cli.progress import CommandDisplay
    from training._recipes.remote_actor import RemoteActor

    started = time.monotonic()
    actor = RemoteActor(
        arguments.address,
        allowed_imports=arguments.allow_import,
        timeout=arguments.timeout,
        token=read_token(arguments.token_file),
        ssl=client_context(arguments),
        copy=load_copy(arguments),
    )
    with CommandDisplay(bar=False):
        figures = interrupts.run(actor.act, _GRACE_SECONDS)
    print_result({**figures, "seconds": round(time.monotonic() - started, 2)})
    return 0
