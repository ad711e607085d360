"""`aionet status`"""

import argparse
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from training._cli import interrupts, options
from training._cli.options import seconds
from training._cli.output import print_result
from training._cli.status_text import lines
from training._cli.status_watch import Status, open_view
from training._errors import InputError, RunFailed
from training._text import printable

_GRACE_SECONDS = 0.5
_INTERVAL_SECONDS = 1.0

SUMMARY = "show a replay server's tables and clients, and who waits for whom"
DESCRIPTION = """\
Show a replay server's sizes, rates, memory, journal, taken rows and clients,
and who waits for whom. It may be a server of `aionet serve`, of
`aionet train` or of your own. Several addresses are shards, and are added up.
"""
EXAMPLES = """\
examples:
  aionet status tcp://127.0.0.1:7000
  aionet status tcp://127.0.0.1:7000 --watch
  aionet status tcp://10.0.0.1:7000 tcp://10.0.0.2:7000 --token-file token
  aionet status tcp://10.0.0.1:7000 --token-file token --tls-ca cert.pem --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "addresses",
        nargs="+",
        metavar="ADDRESS",
        help="tcp://HOST:PORT or unix://PATH, of one server or of each shard",
    )
    parser.add_argument("--json", action="store_true", help="print it all as one JSON object")
    parser.add_argument(
        "--watch",
        action="store_true",
        help="show it again and again until Ctrl-C, and wait for a server that is away",
    )
    parser.add_argument(
        "--interval",
        type=seconds,
        metavar="SECONDS",
        help="the time between two looks of --watch (default: 1)",
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=5.0,
        metavar="SECONDS",
        help="how long to wait for the server (default: 5)",
    )
    options.add_client_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.watch:
        return _watch(arguments)
    if arguments.interval is not None:
        raise InputError("--interval has no effect without --watch. Pass that too.")
    status = interrupts.run(lambda: _fetch(arguments), _GRACE_SECONDS)
    if arguments.json:
        print_result(status)
    else:
        print("\n".join(map(printable, lines(arguments.addresses, status))))
    return 0


def _watch(arguments: argparse.Namespace) -> int:
    import logging

    logging.disable(logging.WARNING)  # The view itself says when the server has gone.
    try:
        interrupts.run(lambda: _follow(arguments), _GRACE_SECONDS)
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


async def _fetch(arguments: argparse.Namespace) -> Status:
    async with _connected(arguments) as look:
        return await look()


async def _follow(arguments: argparse.Namespace) -> None:
    import asyncio

    interval = arguments.interval or _INTERVAL_SECONDS
    layout = partial(lines, arguments.addresses)
    with contextlib.closing(open_view(layout, as_json=arguments.json)) as view:
        while True:
            try:
                async with _connected(arguments) as look:
                    while True:
                        view.show(await look())
                        await asyncio.sleep(interval)
            except RunFailed as error:
                view.show_absence(str(error))
            await asyncio.sleep(interval)


@contextlib.asynccontextmanager
async def _connected(
    arguments: argparse.Namespace,
) -> AsyncIterator[Callable[[], Awaitable[Status]]]:
    """Give a function that asks for the status. A server that is away raises `RunFailed`."""
    import asyncio
    import secrets

    import aionet
    from rbcore.service import ReplayClient

    token = options.read_token(arguments.token_file)
    context = options.client_context(arguments)
    name = f"status-{secrets.token_hex(4)}"
    is_sharded = len(arguments.addresses) > 1
    try:
        client = ReplayClient(
            arguments.addresses if is_sharded else arguments.addresses[0],
            name=name,
            connect_timeout=arguments.timeout,
            token=token,
            ssl=context,
        )
    except ValueError as error:
        raise InputError(str(error)) from None

    def without_us(status: Status) -> Status:
        return {**status, "clients": [each for each in status["clients"] if each["name"] != name]}

    async def look() -> Status:
        status = await client.status(timeout=arguments.timeout)
        if is_sharded:
            return {**status, "shards": [each and without_us(each) for each in status["shards"]]}
        return without_us(status)

    try:
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(client)
            except ValueError as error:  # The shards differ, or one is listed twice.
                raise InputError(str(error)) from None
            try:
                yield look
            except (asyncio.CancelledError, BrokenPipeError):
                await stack.aclose()  # A watch's normal end, so the server logs no lost client.
                raise
    except aionet.Refused as error:
        raise InputError(str(error)) from None
    except (aionet.Error, TimeoutError) as error:
        raise RunFailed(str(error)) from None
