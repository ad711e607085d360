"""`aionet status`"""

import argparse
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from training._cli import interrupts, options
from training._cli.options import seconds
from training._cli.output import print_result
from training._cli.status_watch import Aligned, open_view
from training._errors import InputError, RunFailed
from training._text import printable

_GRACE_SECONDS = 0.5
_INTERVAL_SECONDS = 1.0
_MAX_CLIENTS = 20
_MAX_HOLDERS = 8

_Status = Mapping[str, Any]

SUMMARY = "show a replay server's tables and clients, and who waits for whom"
DESCRIPTION = """\
Show a replay server's sizes, rates, memory, journal, taken rows and clients,
and who waits for whom. It may be a server of `aionet serve`, of
`aionet train` or of your own.
"""
EXAMPLES = """\
examples:
  aionet status tcp://127.0.0.1:7000
  aionet status tcp://127.0.0.1:7000 --watch
  aionet status tcp://10.0.0.1:7000 --token-file token --tls-ca cert.pem --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="ADDRESS", help="tcp://HOST:PORT or unix://PATH")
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
        print("\n".join(map(printable, _lines(status))))
    return 0


def _watch(arguments: argparse.Namespace) -> int:
    import logging

    logging.disable(logging.WARNING)  # The view itself says when the server has gone.
    try:
        interrupts.run(lambda: _follow(arguments), _GRACE_SECONDS)
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


async def _fetch(arguments: argparse.Namespace) -> _Status:
    async with _connected(arguments) as look:
        return await look()


async def _follow(arguments: argparse.Namespace) -> None:
    import asyncio

    interval = arguments.interval or _INTERVAL_SECONDS
    with contextlib.closing(open_view(_lines, as_json=arguments.json)) as view:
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
) -> AsyncIterator[Callable[[], Awaitable[_Status]]]:
    """Give a function that asks for the status. A server that is away raises `RunFailed`."""
    import asyncio
    import secrets

    import aionet
    from rbcore.service import ReplayClient

    token = options.read_token(arguments.token_file)
    context = options.client_context(arguments)
    name = f"status-{secrets.token_hex(4)}"
    try:
        client = ReplayClient(
            arguments.address,
            name=name,
            connect_timeout=arguments.timeout,
            token=token,
            ssl=context,
        )
    except ValueError as error:
        raise InputError(str(error)) from None

    async def look() -> _Status:
        status = await client.status(timeout=arguments.timeout)
        return {**status, "clients": [each for each in status["clients"] if each["name"] != name]}

    try:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(client)
            try:
                yield look
            except (asyncio.CancelledError, BrokenPipeError):
                await stack.aclose()  # A watch's normal end, so the server logs no lost client.
                raise
    except aionet.Refused as error:
        raise InputError(str(error)) from None
    except (aionet.Error, TimeoutError) as error:
        raise RunFailed(str(error)) from None


def _lines(status: _Status) -> Iterator[str]:
    memory, uptime = _bytes(status["memory_bytes"]), _duration(status["uptime_seconds"])
    yield f"{status['address']}: up for {uptime}, {memory} resident"
    yield f"Snapshots: {_snapshots(status)}"
    # An older server has neither a journal nor leases, nor their keys.
    if (journal := status.get("journal")) is not None:
        yield f"Journal: {_journal(journal)}"
    for name, version in status["weights"].items():
        yield f"Weights {name!r}: version {version}"
    yield ""
    yield from _tables(status["tables"])
    for name, table in status["tables"].items():
        if table["waiting"]:
            yield " ".join([f"In {name!r}, {table['waiting']}.", *_waiters(table)])
        if table.get("rows_taken") or table.get("rows_acked"):
            yield f"In {name!r}, {_leases(table)}."
        if "rows_stale" in table:
            yield f"In {name!r}, {_rollouts(table)}."
    if not any(table["waiting"] for table in status["tables"].values()):
        yield "Nobody waits for a table."
    yield ""
    yield from _clients(status["clients"])


def _snapshots(status: _Status) -> str:
    from training._recipes.job import JOB

    if JOB in status["weights"]:
        return "left to `aionet train`, which saves the buffer in its run folder"
    snapshots = status["snapshots"]
    if snapshots is None:
        return "off, so the rows end with the server"
    age = snapshots["age_seconds"]
    parts = [snapshots["path"], "none yet" if age is None else f"{_duration(age)} old"]
    if snapshots["saving"]:
        parts.append("saving now")
    if snapshots["error"]:
        parts.append(f"THE LAST ONE FAILED: {snapshots['error']}")
    return ", ".join(parts)


def _journal(journal: _Status) -> str:
    seconds = journal["sync_seconds"]
    parts = [
        _bytes(journal["bytes"]),
        "no sync yet" if seconds is None else f"the last sync took {1000 * seconds:,.1f} ms",
    ]
    if journal["error"]:
        parts.append(f"IT HAS FAILED: {journal['error']}")
    return ", ".join(parts)


def _waiters(table: _Status) -> Iterator[str]:
    for key, wish in (("waiting_writers", "to add rows"), ("waiting_samplers", "for a batch")):
        if names := table[key]:
            shown = [
                "the server's own process" if name == "local" else repr(name)
                for name in names[:_MAX_HOLDERS]
            ]
            more = f" and {len(names) - len(shown):,} more" if names[_MAX_HOLDERS:] else ""
            yield f"Waiting {wish}: {', '.join(shown)}{more}."


def _leases(table: _Status) -> str:
    taken = sorted(table["rows_taken"].items(), key=lambda pair: -pair[1])
    holders = [f"{count:,} by {holder!r}" for holder, count in taken[:_MAX_HOLDERS]]
    if rest := taken[_MAX_HOLDERS:]:
        holders.append(f"{sum(count for _, count in rest):,} by others, which --json lists")
    total, listing = sum(count for _, count in taken), f" ({', '.join(holders)})" if taken else ""
    return f"rows taken: {total:,}{listing}; acknowledged: {table['rows_acked']:,}"


def _rollouts(table: _Status) -> str:
    parts = [f"rows reserved: {table['rows_reserved']:,}"]
    parts += (f"lacking {field!r}: {count:,}" for field, count in table["rows_lacking"].items())
    stale, expired = table["rows_stale"], table["rows_expired"]
    dropped = f"dropped: {stale:,} past max_lag and {expired:,} expired"
    if stale or expired:
        dropped += f", {(stale + expired) / max(table['rows_inserted'], 1):.1%} of all added"
    return "; ".join([*parts, dropped])


def _tables(tables: Mapping[str, _Status]) -> Iterator[str]:
    header = ("Table", "Rows", "Capacity", "Memory", "Added/s", "Drawn/s", "Stale", "Limiter")
    rows = [
        (
            name,
            f"{table['size']:,}",
            f"{table['capacity']:,}",
            _bytes(table["memory_bytes"]),
            f"{table['inserts_per_second']:,.1f}",
            f"{table['samples_per_second']:,.1f}",
            f"{table['stale_updates']:,}",
            table["limiter"],
        )
        for name, table in tables.items()
    ]
    return _columns([header, *rows])


def _clients(clients: Sequence[_Status]) -> Iterator[str]:
    if not clients:
        yield "No clients."
        return
    # Those in trouble come first, in case there are too many to show.
    ordered = sorted(clients, key=lambda each: (each["connected"], not each["waiting_for"]))
    rows = [
        (
            client["name"],
            f"{client['rows_inserted']:,}",
            f"{client['rows_sampled']:,}",
            f"{client['rows_waiting']:,}",
            _bytes(client["queued_bytes"]),
            _state(client),
        )
        for client in ordered[:_MAX_CLIENTS]
    ]
    yield from _columns([("Client", "Added", "Drawn", "Held back", "Queued", "State"), *rows])
    if len(clients) > _MAX_CLIENTS:
        yield f"... and {len(clients) - _MAX_CLIENTS:,} more, which --json lists."


def _state(client: _Status) -> str:
    if not client["connected"]:
        return "disconnected"
    return f"waits for {', '.join(client['waiting_for'])}" if client["waiting_for"] else "connected"


def _columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Align rows of a name, some figures and a remark."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, *figures, remark in cells:
        padded = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), remark]
        yield Aligned("  ".join(padded))


def _bytes(count: float) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def _duration(span: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if span >= 2 * size:
            return f"{span / size:.1f} {unit}"
    return f"{span:.0f} s"
