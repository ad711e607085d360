"""Our server in a process of its own, with what can be measured only from inside it."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import numpy as np

from bench.harness import Corrupt, Process, Program
from bench.journal.rows import checked_numbers
from bench.replay.memory import resident_bytes, resident_now
from rbcore import Fifo, Prioritized, ReplayBuffer
from rbcore.service import Queue, ReplayServer, Table

TABLE = "rows"
AUDITED_ROWS = 65_536
TICK_SECONDS = 0.001

TABLES = {
    "queue": lambda size: Table(ReplayBuffer(size, sampler=Fifo(), max_uses=1), limiter=Queue()),
    "uniform": lambda size: Table(ReplayBuffer(size, seed=0)),
    "prioritized": lambda size: Table(ReplayBuffer(size, sampler=Prioritized(), seed=0)),
}


@contextmanager
def running(folder: Path, kind: str, capacity: int, journal: bool) -> Iterator[Process]:
    """Yield a `Served`'s process. It ends by SIGKILL, so it takes no last snapshot."""
    params = {"folder": str(folder), "kind": kind, "capacity": capacity, "journal": journal}
    process = Process(Program("bench.journal.server:serve", params))
    try:
        process.answer()
        yield process
    finally:
        process.kill()


class Served:
    def __init__(self, server: ReplayServer, table: Table, start_seconds: float) -> None:
        self._server, self._table, self._start_seconds = server, table, start_seconds
        self._resident = 0

    def address(self) -> str:
        return self._server.address

    def start_seconds(self) -> float:
        return self._start_seconds

    def inserted(self) -> int:
        return self._table.rows_inserted

    def audit(self, rows: int) -> None:
        """Raise `Corrupt` unless the table seems to hold the first `rows` rows, each once."""
        if len(self._table) != rows:
            raise Corrupt(f"{rows} rows were confirmed, and the table holds {len(self._table)}")
        batch = self._table.buffer.sample(min(rows, AUDITED_ROWS), replace=False)
        numbers = checked_numbers(batch)
        if len(np.unique(numbers)) < len(numbers) or not 0.9 * rows < numbers.max() < rows:
            raise Corrupt("the table holds other rows than those that were confirmed")

    async def save(self) -> None:
        await self._server.snapshot()

    def note_memory(self) -> None:
        self._resident = resident_bytes()

    async def watch_save(self) -> dict[str, float]:
        """Save, and return the longest turn, and the most memory beyond `note_memory`'s."""
        began = last = time.monotonic()
        saving = asyncio.create_task(self._server.snapshot())
        turn, peak = 0.0, self._resident
        while not saving.done():
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            turn, last, peak = max(turn, now - last), now, max(peak, resident_now())
        size = saving.result().stat().st_size
        return {"turn": turn, "rise": peak - self._resident, "seconds": last - began, "size": size}


@asynccontextmanager
async def serve(folder: str, kind: str, capacity: int, journal: bool) -> AsyncIterator[Served]:
    table = TABLES[kind](capacity)
    began = time.monotonic()
    async with ReplayServer(
        "tcp://127.0.0.1:0",
        {TABLE: table},
        snapshot_dir=folder,
        snapshot_interval=0,
        journal=journal,
    ) as server:
        yield Served(server, table, time.monotonic() - began)
