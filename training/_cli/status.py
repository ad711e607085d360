"""`aionet status`"""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from training._cli import interrupts, options
from training._cli.options import seconds
from training._cli.output import print_result
from training._errors import InputError, RunFailed
from training._text import printable

_GRACE_SECONDS = 0.5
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
  aionet status tcp://10.0.0.1:7000 --token-file token --tls-ca cert.pem --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="ADDRESS", help="tcp://HOST:PORT or unix://PATH")
    parser.add_argument("--json", action="store_true", help="print it all as one JSON object")
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=5.0,
        metavar="SECONDS",
        help="how long to wait for the server (default: 5)",
    )
    options.add_client_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    status = interrupts.run(lambda: _fetch(arguments), _GRACE_SECONDS)
    if arguments.json:
        print_result(status)
    else:
        print("\n".join(map(printable, _lines(status))))
    return 0


async def _fetch(arguments: argparse.Namespace) -> _Status:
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
    try:
        async with client:
            status = await client.status(timeout=arguments.timeout)
    except aionet.Refused as error:
        raise InputError(str(error)) from None
    except aionet.Error as error:
        raise RunFailed(str(error)) from None
    return {**status, "clients": [each for each in status["clients"] if each["name"] != name]}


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
            writers, samplers = len(table["waiting_writers"]), len(table["waiting_samplers"])
            yield f"In {name!r}, {table['waiting']} ({writers} writing, {samplers} sampling)."
        if table.get("rows_taken") or table.get("rows_acked"):
            yield f"In {name!r}, {_leases(table)}."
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


def _leases(table: _Status) -> str:
    taken = sorted(table["rows_taken"].items(), key=lambda pair: -pair[1])
    holders = [f"{count:,} by {holder!r}" for holder, count in taken[:_MAX_HOLDERS]]
    if rest := taken[_MAX_HOLDERS:]:
        holders.append(f"{sum(count for _, count in rest):,} by others, which --json lists")
    total, listing = sum(count for _, count in taken), f" ({', '.join(holders)})" if taken else ""
    return f"rows taken: {total:,}{listing}; acknowledged: {table['rows_acked']:,}"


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
    """Align rows of a name, some figures and a remark. Nothing is wrapped or cut."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, *figures, remark in cells:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), remark])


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
