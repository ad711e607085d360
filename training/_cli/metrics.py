"""A server's status as Prometheus metrics. It needs the `prometheus` extra."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

Status = Mapping[str, Any]


class _Figure(NamedTuple):
    """A name that ends in `_total` is a counter's. A status without the key gives no sample."""

    key: str
    name: str
    meaning: str
    number: Callable[[Any], float] = float


def _total(counts: Mapping[str, int]) -> int:
    return sum(counts.values())


def _connected(clients: Iterable[Status]) -> int:
    return sum(client["connected"] for client in clients)


_SERVER = (
    _Figure("uptime_seconds", "uptime_seconds", "Time since the server started"),
    _Figure("memory_bytes", "memory_bytes", "The server's resident memory"),
    # Not by name: clients come and go, and Prometheus keeps a series for each label.
    _Figure("clients", "clients", "Clients, including those that may come back", len),
    _Figure("clients", "connected_clients", "Clients that are connected now", _connected),
)
_TABLE = (
    _Figure("size", "rows", "Rows held"),
    _Figure("capacity", "capacity_rows", "The most rows that it can hold"),
    _Figure("memory_bytes", "memory_bytes", "About what the held rows take"),
    _Figure("rows_inserted", "inserted_rows_total", "Rows added"),
    # Prometheus would take a counter that falls for a restart.
    _Figure("rows_sampled", "sampled_rows", "Rows drawn, less those that went back"),
    _Figure("rows_taken", "taken_rows", "Rows under a lease", _total),
    _Figure("rows_acked", "acked_rows_total", "Rows acknowledged"),
    _Figure("rows_stale", "stale_rows_total", "Rollouts dropped for being past max_lag"),
    _Figure("rows_expired", "expired_rows_total", "Rollouts dropped from incomplete groups"),
    _Figure("rows_reserved", "reserved_rows", "Rollouts that generators have yet to add"),
    _Figure("stale_updates", "stale_updates_total", "Updates of rows that had gone"),
    _Figure("waiting_writers", "waiting_writers", "Clients that wait to write", len),
    _Figure("waiting_samplers", "waiting_samplers", "Clients that wait to draw", len),
)
_WEIGHTS = (_Figure("version", "version", "The newest version"),)
_SNAPSHOT = (
    _Figure("age_seconds", "age_seconds", "The age of the last snapshot"),
    _Figure("error", "failed", "1 if the last snapshot failed", bool),
)
_JOURNAL = (
    _Figure("bytes", "bytes", "The size of the journal's files"),
    _Figure("sync_seconds", "sync_seconds", "How long the last write and sync took"),
    _Figure("error", "failed", "1 if the journal has failed", bool),
)


def metrics_of(status: Status) -> Iterator[Metric]:
    weights = {name: {"version": version} for name, version in status.get("weights", {}).items()}
    yield from _families("server", _SERVER, {"": status})
    yield from _families("table", _TABLE, status["tables"], label="table")
    yield from _lacking_rows(status["tables"])
    yield from _families("weights", _WEIGHTS, weights, label="name")
    yield from _families("snapshot", _SNAPSHOT, {"": status.get("snapshots") or {}})
    yield from _families("journal", _JOURNAL, {"": status.get("journal") or {}})


def _lacking_rows(tables: Mapping[str, Status]) -> Iterator[Metric]:
    family = GaugeMetricFamily(
        "aionet_table_lacking_rows", "Rollouts that lack a late field", labels=["table", "field"]
    )
    for name, table in tables.items():
        for field, count in table.get("rows_lacking", {}).items():
            family.add_metric([name, field], count)
    if family.samples:
        yield family


def _families(
    part: str, figures: Iterable[_Figure], sources: Mapping[str, Status], label: str | None = None
) -> Iterator[Metric]:
    for key, name, meaning, number in figures:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"aionet_{part}_{name}", meaning, labels=[label] if label else [])
        for owner, source in sources.items():
            # `None` is a figure that is not known yet, or an error that there has not been.
            if key in source and (source[key] is not None or number is bool):
                family.add_metric([owner] if label else [], float(number(source[key])))
        if family.samples:
            yield family
