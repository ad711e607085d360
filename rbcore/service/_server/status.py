"""What a server is doing, as plain data."""

import asyncio
import resource
import sys
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rbcore.service._table.table import Table
from rbcore.service._trees import schema_bytes

_RATE_SECONDS = 10


class Meter:
    """Notes the tables' counts each second, so that rates do not depend on who asks when."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._tables = tables
        self._marks: deque[tuple[float, dict[str, tuple[int, int]]]] = deque(maxlen=_RATE_SECONDS)
        self.start()

    def start(self) -> None:
        self._started = time.monotonic()
        self._marks.clear()
        self._mark()

    async def run(self) -> None:
        """Take notes until cancelled."""
        while True:
            await asyncio.sleep(1)
            self._mark()

    def status(self) -> dict[str, Any]:
        return {
            "uptime_seconds": time.monotonic() - self._started,
            "memory_bytes": _resident_bytes(),
            "tables": {name: self._table_status(name) for name in self._tables},
        }

    def _mark(self) -> None:
        counts = {name: (t.rows_inserted, t.rows_sampled) for name, t in self._tables.items()}
        self._marks.append((time.monotonic(), counts))

    def _table_status(self, name: str) -> dict[str, Any]:
        table = self._tables[name]
        then, counts = self._marks[0]
        seconds = max(time.monotonic() - then, 1e-9)
        inserted, sampled = counts[name]
        return {
            "size": len(table),
            "capacity": table.buffer.capacity,
            "memory_bytes": len(table) * _stored_row_bytes(table.buffer._layout()),
            "limiter": repr(table.limiter),
            "rows_inserted": table.rows_inserted,
            "rows_sampled": table.rows_sampled,
            "stale_updates": table.buffer.stale_updates,
            "inserts_per_second": (table.rows_inserted - inserted) / seconds,
            "samples_per_second": (table.rows_sampled - sampled) / seconds,
            "waiting_writers": sorted({feed.client for feed in table._feeds}),
            "waiting_samplers": sorted({draw.client for draw in table._draws}),
            "waiting": _who_waits(table),
        }


def _who_waits(table: Table) -> str | None:
    if table._paused:
        return "all wait for a snapshot"
    starved = table._draws and table._next_of(table._draws) is None
    if table._feeds:
        return (
            "writers and samplers wait for each other" if starved else "writers wait for samplers"
        )
    return "samplers wait for writers" if starved else None


def _stored_row_bytes(layout: dict[str, Any]) -> int:
    schema = dict(layout["schema"] or {})
    if layout["kind"] == "steps":
        schema.pop("next_obs", None)
    return schema_bytes(schema)


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    except OSError:  # the peak is the nearest that other systems offer
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024
