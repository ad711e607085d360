"""One row at a time from a blocking client, which waits until the server has it in memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from pkgutil import resolve_name
from statistics import median
from time import perf_counter
from typing import Any, Protocol

from bench.journal.disk import new_folder
from bench.journal.rows import Source, checked_numbers, require_each_once
from bench.replay.rows import Columns

MOST_ROWS = 1 << 14  # in one round


class Adder(Protocol):
    def add(self, row: Columns) -> None:
        """Return once the server has confirmed this row."""

    def drain(self) -> Columns:
        """Remove and return all the rows."""


@contextmanager
def adds(library: str, options: Any) -> Iterator[Callable[[float], dict[str, float]]]:
    def run_round(seconds: float) -> dict[str, float]:
        times: list[float] = []
        first, deadline = source.issued, perf_counter() + seconds
        while not times or (len(times) < MOST_ROWS and perf_counter() < deadline):
            row = {name: column[0] for name, column in source.fresh(1).items()}
            began = perf_counter()
            adder.add(row)
            times.append(perf_counter() - began)
        require_each_once(checked_numbers(adder.drain()), first, source.issued)
        return {"value": median(times), "p99": sorted(times)[len(times) * 99 // 100]}

    source = Source()
    start: Callable[[Path], AbstractContextManager[Adder]] = resolve_name(f"{library}:adding")
    with new_folder() as folder, start(folder, **options) as adder:
        yield run_round
