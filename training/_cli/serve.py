"""`aionet serve`"""

import argparse
import contextlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from training._cli import interrupts, options
from training._cli.output import in_command_terms, print_result
from training._errors import InputError

if TYPE_CHECKING:
    from rbcore.service import ReplayServer, Table
    from training._cli.metrics_server import MetricsServer
    from training._cli.server_config import ServerConfig

SUMMARY = "serve the replay tables that a TOML file describes"
DESCRIPTION = """\
Serve replay tables to rbcore.service clients. Once it listens, it prints its
address and its tables' sizes as one line of JSON. Ctrl-C, SIGTERM or SIGHUP
ends it, after a last snapshot if there is a snapshot_dir.

a minimal CONFIG.toml:
  address = "tcp://127.0.0.1:7000"
  [tables.replay]
  capacity = 100_000

the server's keys, above the first table (paths count from the file's folder):
  address            tcp://HOST:PORT or unix://PATH (default: as above). For
                     other machines, use the host 0.0.0.0, and a token
  snapshot_dir       where tables are saved and restored (default: nowhere)
  snapshot_interval  seconds between snapshots; 0 for no timer (default: 300)
  journal            true puts each change on disk before it is confirmed, so a
                     crash loses none; needs snapshot_dir (default: false). If
                     it cannot be written, the server exits with 1
  tls_cert, tls_key  PEM files, for TLS; the first may hold both
  peer_timeout       seconds that a client may stay away (default: 30)
  queue_bytes        the bound on each of a client's queues (default: 16 MiB)
  max_message_bytes  the largest chunk or batch (default: 1 GiB)
  shared_memory      false keeps clients on this host to the socket
                     (default: true)
  accept_weights     true lets clients publish weights (default: false)
  max_weight_bytes   the largest set of weights (default: max_message_bytes if
                     that is set, or else 32 GiB)
  metrics_port       offers Prometheus metrics at /metrics on this port; needs
                     the prometheus extra (default: no metrics)
  metrics_host       the IP address for that port, which takes no token
                     (default: 127.0.0.1)

each table's keys, under [tables.NAME] (the first choice is the default):
  capacity           the rows that it holds; required
  buffer             "rows", or "transitions" with n_step, gamma, frame_stack,
                     or "rollouts"
  sampler            "uniform", "fifo", "lifo", "max_heap", "min_heap", or
                     "prioritized" with alpha
  limiter            "min_size" with min_size, "queue" with lease, or
                     "samples_per_insert" with ratio, min_size, tolerance
  lease              seconds after which a queue's taken rows go back
                     (default: no limit)
  schema             as in { obs = ["float32", [17]], reward = "float32" }
                     (default: the first row's). A first axis of "any" may
                     vary in length, and "str" and "bytes" are dtypes too
  capacity_bytes     the bound on variable and compressed data (default: none)
  compress           the fields to compress, as in ["obs"] (default: none)
  storage_dir        a folder for scratch files that hold the rows
                     (default: they are held in memory)
  max_uses           draws after which a row is removed (default: no limit)
  seed               seeds the sampler (default: random)

with buffer = "rollouts", a table is a queue for generators, judges and a
learner. It needs capacity and schema, and takes only lease and these:
  group_by           the field whose value a group's rows share
  group_size         the rows in a group; above 1 it needs expire (default: 1)
  late               the fields that are filled in later, as in ["reward"]
  expire             seconds after which an incomplete group is dropped
  weights            the name of the weights that the field "version" counts
                     (default: "policy"); publishing them needs accept_weights
  max_lag            versions that a group may be behind (default: no limit)
  rows_per_version   the rows that the learner uses for each version, by which
                     reserve paces the generators
"""
EXAMPLES = """\
examples:
  aionet serve server.toml
  aionet serve server.toml --token-file token
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", type=Path, metavar="CONFIG.toml", help="the address, tables and snapshots"
    )
    options.add_token_option(parser)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return in_command_terms(super().formatMessage(record))


def execute(arguments: argparse.Namespace) -> int:
    import asyncio

    token = options.read_token(arguments.token_file)
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger().addHandler(handler)
    logging.getLogger("rbcore").setLevel(logging.INFO)
    try:
        return asyncio.run(_serve(arguments.config, token))
    except InputError:
        raise
    except ValueError as error:  # the address, or a snapshot that does not fit the tables
        raise InputError(f"{arguments.config}: {error}") from None


def _build(
    config: "ServerConfig", path: Path, token: str | None
) -> tuple["ReplayServer", dict[str, "Table"]]:
    from rbcore.service import ReplayServer
    from training._cli.server_config import build_tables

    tables = build_tables(config, path)
    context = None
    if config.tls_cert is not None:
        key = None if config.tls_key is None else Path(config.tls_key)
        context = options.server_context(Path(config.tls_cert), key)
    server = ReplayServer(
        config.address,
        tables,
        snapshot_dir=config.snapshot_dir,
        snapshot_interval=config.snapshot_interval,
        journal=config.journal,
        queue_bytes=config.queue_bytes,
        max_message_bytes=config.max_message_bytes,
        peer_timeout=config.peer_timeout,
        token=token,
        ssl=context,
        shared_memory=config.shared_memory,
        accept_weights=config.accept_weights,
        max_weight_bytes=config.max_weight_bytes,
    )
    return server, tables


def _bind_metrics(host: str, port: int) -> "MetricsServer":
    import importlib.util

    from training._distribution import missing

    if importlib.util.find_spec("prometheus_client") is None:
        raise InputError(missing("prometheus", "metrics_port"))
    from training._cli.metrics_server import MetricsServer

    return MetricsServer(host, port)


async def _serve(path: Path, token: str | None) -> int:
    import asyncio

    from aionet._internal import together
    from rbcore._internal import until_journal_fails
    from training._cli.server_config import read_config

    config = read_config(path)
    server, tables = _build(config, path, token)
    received: asyncio.Queue[int] = asyncio.Queue()
    async with contextlib.AsyncExitStack() as stack:
        metrics, addresses = None, {}
        if config.metrics_port is not None:  # First, since restoring the tables may take long.
            metrics = stack.enter_context(_bind_metrics(config.metrics_host, config.metrics_port))
        await stack.enter_async_context(server)
        if metrics is not None:
            await stack.enter_async_context(metrics.serving(server.status))
            addresses["metrics"] = metrics.url
        # Until now a signal ends the process at once. From here on there are rows to save: the
        # last snapshot gets all the time that it needs, and its failure is the command's.
        for number in interrupts.signals():
            asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
        sizes = {name: len(table) for name, table in tables.items()}
        print_result({"address": server.address, "rows": sizes, **addresses})
        endings = (received.get(), until_journal_fails(server))
        [ending] = await together(endings, until=asyncio.FIRST_COMPLETED)
    # After a failure of the journal, leaving the block has raised its cause.
    return 128 + ending if isinstance(ending, int) else 1
