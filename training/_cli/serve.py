"""`aionet serve`"""

import argparse
import logging
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from training._cli import credentials
from training._cli.output import print_result
from training._recipes.errors import InputError

if TYPE_CHECKING:
    from rbcore.service import ReplayServer, Table


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "serve the replay tables that a TOML file describes, until Ctrl-C or SIGTERM"
    parser = commands.add_parser("serve", help=summary, description=summary)
    parser.add_argument(
        "config", type=Path, metavar="CONFIG.toml", help="the address, tables and snapshots"
    )
    credentials.add_token_option(parser)
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> int:
    import asyncio

    token = credentials.read_token(arguments.token_file)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("rbcore").setLevel(logging.INFO)
    try:
        return asyncio.run(_serve(arguments.config, token))
    except InputError:
        raise
    except ValueError as error:  # the address, or a snapshot that does not fit the tables
        raise InputError(f"{arguments.config}: {error}") from None


def _build(path: Path, token: str | None) -> tuple["ReplayServer", dict[str, "Table"]]:
    from rbcore.service import ReplayServer
    from training._cli.server_config import build_tables, read_config

    config = read_config(path)
    tables = build_tables(config, path)
    context = None
    if config.tls_certificate is not None:
        key = None if config.tls_key is None else Path(config.tls_key)
        context = credentials.server_context(Path(config.tls_certificate), key)
    server = ReplayServer(
        config.address,
        tables,
        snapshot_dir=config.snapshot_dir,
        snapshot_interval=config.snapshot_interval,
        queue_bytes=config.queue_bytes,
        max_message_bytes=config.max_message_bytes,
        peer_timeout=config.peer_timeout,
        token=token,
        ssl=context,
    )
    return server, tables


async def _serve(path: Path, token: str | None) -> int:
    import asyncio

    server, tables = _build(path, token)
    received: asyncio.Queue[int] = asyncio.Queue()
    async with server:
        # Until now a signal ends the process at once. From here on there are rows to save: the
        # last snapshot gets all the time that it needs, and its failure is the command's.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
        sizes = {name: len(table) for name, table in tables.items()}
        print_result({"address": server.address, "rows": sizes})
        return 128 + await received.get()
