"""The rows that generators have been told to make, and have not added yet."""

import time
from collections import deque
from dataclasses import dataclass, field


@dataclass(slots=True)
class _Reservation:
    call: int
    rows: int
    used: int = 0
    since: float = field(default_factory=time.monotonic)


class Reservations:
    """They only pace generators, so a restart forgets them."""

    def __init__(self) -> None:
        self.rows = 0
        self.by_author: dict[int, deque[_Reservation]] = {}

    def oldest(self) -> float | None:
        return min((own[0].since for own in self.by_author.values()), default=None)

    def begun(self, group_size: int) -> int:
        """How many rows have come of groups whose other rows are still reserved."""
        return sum(own[0].used % group_size for own in self.by_author.values())

    def add(self, author: int, call: int, rows: int) -> None:
        self.by_author.setdefault(author, deque()).append(_Reservation(call, rows))
        self.rows += rows

    def use(self, author: int, rows: int) -> None:
        while rows and (own := self.by_author.get(author)):
            used = min(rows, own[0].rows)
            rows, self.rows, own[0].rows = rows - used, self.rows - used, own[0].rows - used
            own[0].used += used
            if not own[0].rows:
                self._end(author, own[0])

    def cancel(self, author: int, call: int | None = None) -> None:
        """End the one that this call made, or all of an author's."""
        for each in [e for e in self.by_author.get(author, ()) if call in (None, e.call)]:
            self._end(author, each)

    def lapse(self, before: float) -> None:
        for author, own in list(self.by_author.items()):
            while own and own[0].since <= before:
                self._end(author, own[0])

    def _end(self, author: int, reservation: _Reservation) -> None:
        self.rows -= reservation.rows
        self.by_author[author].remove(reservation)
        if not self.by_author[author]:
            del self.by_author[author]
