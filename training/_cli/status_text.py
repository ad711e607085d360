"""The status of a server, or of shards, as lines of text."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import starmap

from training._cli.status_watch import Aligned, Status
from training._text import printable

_MAX_CLIENTS = 20
_MAX_HOLDERS = 8
_CLIENT_COUNTS = ("rows_inserted", "rows_sampled", "rows_waiting", "queued_bytes")


def lines(addresses: Sequence[str], status: Status) -> Iterator[str]:
    return _shards(addresses, status) if len(addresses) > 1 else _server(status)


def _server(status: Status) -> Iterator[str]:
    memory, uptime = _bytes(status["memory_bytes"]), _duration(status["uptime_seconds"])
    yield f"{status['address']}: up for {uptime}, {memory} resident"
    yield f"Snapshots: {_snapshots(status)}"
    # An older server has neither a journal nor leases, nor their keys.
    if (journal := status.get("journal")) is not None:
        yield f"Journal: {_journal(journal)}"
    yield from _contents(status)
    yield from _clients(status["clients"])


def _shards(addresses: Sequence[str], status: Status) -> Iterator[str]:
    shards = dict(zip(addresses, status["shards"], strict=True))
    present = {address: shard for address, shard in shards.items() if shard is not None}
    memory = _bytes(sum(shard["memory_bytes"] for shard in present.values()))
    if away := len(shards) - len(present):
        yield f"{len(shards)} shards, {away} AWAY and not counted: {memory} resident"
    else:
        yield f"{len(shards)} shards: {memory} resident"
    for address, shard in present.items():
        if shard["snapshots"] and shard["snapshots"]["error"]:
            yield f"Snapshots of {address}: {_snapshots(shard)}"
        if shard["journal"] and shard["journal"]["error"]:
            yield f"Journal of {address}: {_journal(shard['journal'])}"
    yield from _contents(status)
    header = ("Shard", "Rows", "Resident", "Added/s", "Drawn/s", "Clients", "State")
    yield from _columns([header, *starmap(_shard, shards.items())])
    yield ""
    yield from _clients(_merged(each for shard in present.values() for each in shard["clients"]))


def _shard(address: str, shard: Status | None) -> Sequence[str]:
    if shard is None:
        return (address, *"-----", "AWAY")
    rows, added, drawn = (
        sum(table[key] for table in shard["tables"].values())
        for key in ("size", "inserts_per_second", "samples_per_second")
    )
    waits = (f"in {name!r}, {t['waiting']}" for name, t in shard["tables"].items() if t["waiting"])
    return (
        address,
        f"{rows:,}",
        _bytes(shard["memory_bytes"]),
        f"{added:,.1f}",
        f"{drawn:,.1f}",
        f"{len(shard['clients']):,}",
        "; ".join([f"up for {_duration(shard['uptime_seconds'])}", *waits]),
    )


def _merged(entries: Iterable[Status]) -> list[Status]:
    """Every shard lists a client. Make one entry of those, which shows trouble with any shard."""
    by_name = defaultdict(list)
    for entry in entries:
        by_name[entry["name"]].append(entry)
    return [
        {
            "name": name,
            "connected": all(each["connected"] for each in seen),
            "waiting_for": sorted({wish for each in seen for wish in each["waiting_for"]}),
            **{key: sum(each[key] for each in seen) for key in _CLIENT_COUNTS},
        }
        for name, seen in sorted(by_name.items())
    ]


def _contents(status: Status) -> Iterator[str]:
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


def _snapshots(status: Status) -> str:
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


def _journal(journal: Status) -> str:
    seconds = journal["sync_seconds"]
    parts = [
        _bytes(journal["bytes"]),
        "no sync yet" if seconds is None else f"the last sync took {1000 * seconds:,.1f} ms",
    ]
    if journal["error"]:
        parts.append(f"IT HAS FAILED: {journal['error']}")
    return ", ".join(parts)


def _waiters(table: Status) -> Iterator[str]:
    for key, wish in (("waiting_writers", "to add rows"), ("waiting_samplers", "for a batch")):
        if names := table[key]:
            shown = [
                "the server's own process" if name == "local" else repr(name)
                for name in names[:_MAX_HOLDERS]
            ]
            more = f" and {len(names) - len(shown):,} more" if names[_MAX_HOLDERS:] else ""
            yield f"Waiting {wish}: {', '.join(shown)}{more}."


def _leases(table: Status) -> str:
    taken = sorted(table["rows_taken"].items(), key=lambda pair: -pair[1])
    holders = [f"{count:,} by {holder!r}" for holder, count in taken[:_MAX_HOLDERS]]
    if rest := taken[_MAX_HOLDERS:]:
        holders.append(f"{sum(count for _, count in rest):,} by others, which --json lists")
    total, listing = sum(count for _, count in taken), f" ({', '.join(holders)})" if taken else ""
    return f"rows taken: {total:,}{listing}; acknowledged: {table['rows_acked']:,}"


def _rollouts(table: Status) -> str:
    parts = [f"rows reserved: {table['rows_reserved']:,}"]
    parts += (f"lacking {field!r}: {count:,}" for field, count in table["rows_lacking"].items())
    stale, expired = table["rows_stale"], table["rows_expired"]
    dropped = f"dropped: {stale:,} past max_lag and {expired:,} expired"
    if stale or expired:
        dropped += f", {(stale + expired) / max(table['rows_inserted'], 1):.1%} of all added"
    return "; ".join([*parts, dropped])


def _tables(tables: Mapping[str, Status]) -> Iterator[str]:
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


def _clients(clients: Sequence[Status]) -> Iterator[str]:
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


def _state(client: Status) -> str:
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
