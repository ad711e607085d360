"""What a server is doing, as plain data."""

import asyncio
import resource
import sys
import time
from collections import Counter, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rbcore.service._server.members import Members
from rbcore.service._table.gate import Gate
from rbcore.service._table.table import Table

_RATE_SECONDS = 10


class Meter:
    """Notes the tables' counts each second, so that rates do not depend on who asks when."""

    def __init__(self, tables: Mapping[str, Table], members: Members) -> None:
        self._tables, self._members = tables, members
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
        gate = table._gate
        then, counts = self._marks[0]
        seconds = max(time.monotonic() - then, 1e-9)
        inserted, sampled = counts[name]
        taken: Counter[str] = Counter()
        for holder, rows in gate.contents.leases.taken().items():
            taken[self._members.name_of(holder)] += rows
        return {
            "size": len(table),
            "capacity": table.buffer.capacity,
            "memory_bytes": len(table) * gate.contents.core.stored_row_bytes,
            "limiter": repr(table.limiter),
            "rows_inserted": table.rows_inserted,
            "rows_sampled": table.rows_sampled,
            "rows_taken": dict(sorted(taken.items())),
            "rows_acked": gate.contents.acked,
            "stale_updates": table.buffer.stale_updates,
            "inserts_per_second": (table.rows_inserted - inserted) / seconds,
            "samples_per_second": max(table.rows_sampled - sampled, 0) / seconds,
            "waiting_writers": sorted({feed.name for feed in gate.feeds}),
            "waiting_samplers": sorted({waiter.name for waiter in gate.waiters}),
            "waiting": _who_waits(gate),
            **gate.status(),
        }


def _who_waits(gate: Gate) -> str | None:
    if gate.paused:
        return "all wait while the table is restored or indexed"
    if gate.stalled:
        return "writers wait for the disk"
    starved = gate.is_starved()
    if gate.feeds:
        return (
            "writers and samplers wait for each other" if starved else "writers wait for samplers"
        )
    return "samplers wait for writers" if starved else None


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    except OSError:  # the peak is the nearest that other systems offer
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024
