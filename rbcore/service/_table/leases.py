"""Who holds which of a queue's rows."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rbcore.service._table.changes import Ids


@dataclass(eq=False, slots=True)
class Lease:
    """The rows that one call still holds. If `drawn`, they only wait for word of their delivery."""

    holder: int
    call: int
    drawn: bool
    rows: set[int]
    since: float


class Leases:
    """Iterating gives the oldest first. `drawn_rows` counts those that are on their way."""

    def __init__(self) -> None:
        self.drawn_rows = 0
        self._by_call: dict[tuple[int, int], Lease] = {}
        self._by_row: dict[int, Lease] = {}

    def __iter__(self) -> Iterator[Lease]:
        return iter(self._by_call.values())

    def __bool__(self) -> bool:
        return bool(self._by_call)

    def get(self, holder: int, call: int) -> Lease | None:
        return self._by_call.get((holder, call))

    def taken(self) -> Counter[int]:
        """How many rows each holder has taken."""
        counts: Counter[int] = Counter()
        for lease in self:
            if not lease.drawn:
                counts[lease.holder] += len(lease.rows)
        return counts

    def rows_of(self, holder: int, *, drawn: bool) -> list[int]:
        leases = [each for each in self if each.holder == holder and each.drawn == drawn]
        return [row for lease in leases for row in lease.rows]

    def add(self, holder: int, call: int, ids: Ids, drawn: bool) -> None:
        rows = set(ids.tolist())
        lease = self._by_call.setdefault(
            (holder, call), Lease(holder, call, drawn, set(), time.monotonic())
        )
        self.drawn_rows += len(rows) if lease.drawn else 0
        lease.rows |= rows
        self._by_row |= dict.fromkeys(rows, lease)

    def end(self, rows: Iterable[int], holder: int | None = None) -> list[int]:
        """End the leases on these rows, or only a `holder`'s takes. Return those that had one."""
        ended = []
        for row in rows:
            lease = self._by_row.get(row)
            if lease and (holder is None or (lease.holder == holder and not lease.drawn)):
                del self._by_row[row]
                lease.rows.remove(row)
                self.drawn_rows -= lease.drawn
                ended.append(row)
                if not lease.rows:
                    del self._by_call[lease.holder, lease.call]
        return ended


def as_ids(rows: Iterable[int]) -> Ids:
    return np.fromiter(rows, np.int64)
