"""Rules for when a table lets rows in and batches out. They hold no state of their own."""

import math
import sys
from abc import ABC, abstractmethod

import msgspec

from aionet._internal import check_amount, check_count
from rbcore._buffer import ArrayBuffer
from rbcore._core import Core


class Counts(msgspec.Struct, frozen=True, gc=False):
    """What a limiter knows of its table, in rows."""

    size: int
    inserted: int
    sampled: int


class Limiter(ABC):
    def __init__(self, min_size: int) -> None:
        self._min_size = check_count("min_size", min_size)

    @property
    def min_size(self) -> int:
        """How many rows the table must hold before anything is drawn."""
        return self._min_size

    def _check(self, buffer: ArrayBuffer) -> None:
        """Raise `ValueError` if it cannot work with this buffer."""
        if self._min_size > buffer.capacity:
            raise ValueError(
                f"{self!r} waits for more rows than the buffer's capacity of "
                f"{buffer.capacity}. Lower min_size, or use a larger buffer."
            )

    @abstractmethod
    def _room(self, counts: Counts, starved: bool, core: Core) -> int:
        """How many rows may go in now. `starved`: samplers wait, and none can be served."""

    def _room_in_gaps(self, counts: Counts, buffer: ArrayBuffer) -> int:
        """With no `_room`: how many rows could go in if the held ones were moved together."""
        return 0

    def _allows(self, counts: Counts, rows: int) -> bool:
        """Whether that many rows may be drawn now."""
        return counts.size >= self._min_size

    def _check_draw(self, rows: int, least: int) -> None:  # noqa: B027
        """Refuse a batch of `rows`, or `least` without its padding, that could never be drawn."""

    def _forgiven(self, counts: Counts) -> int:
        """The count of drawn rows, changed if under this limiter it leaves one side in debt."""
        return counts.sampled

    def _describe(self, counts: Counts) -> str:
        return (
            f"the limiter is {self!r}; the table holds {counts.size} rows, "
            f"with {counts.inserted} inserted and {counts.sampled} drawn"
        )


class MinSize(Limiter):
    """Samplers wait until the table holds `min_size` rows. Writers never wait.

    Args:
        min_size: how many rows, at most the buffer's capacity.

    Raises:
        TypeError, ValueError: it is not an integer of 1 or more.
    """

    def __repr__(self) -> str:
        return f"MinSize({self._min_size})"

    def _room(self, counts: Counts, starved: bool, core: Core) -> int:
        return sys.maxsize


class SamplesPerInsert(Limiter):
    """Keeps `ratio` rows drawn for each row added, by holding back whichever side is ahead.

    Writers pass beyond the tolerance only where both sides would otherwise wait for ever: to reach
    `min_size`, and to supply a batch that cannot be drawn without more rows. Samplers pass beyond
    it only in `sample_groups`, whose size is not known beforehand; later draws wait the longer.

    Args:
        ratio: the rows drawn for each row added, counted from the first row.
        min_size: how many rows the table must hold before anything is drawn.
        tolerance: how far the rows drawn may be from `ratio` times the rows added. By default it
            is `ratio * min_size`. No batch may exceed twice it.

    Raises:
        ValueError: `ratio` is not above 0, or `tolerance` is below it or below 1.
    """

    def __init__(self, ratio: float, *, min_size: int = 1, tolerance: float | None = None) -> None:
        super().__init__(min_size)
        self._ratio = check_amount("ratio", ratio)
        if self._ratio == 0:
            raise ValueError("ratio must be above 0: it is the rows drawn for each row added.")
        least = max(self._ratio, 1.0)
        if tolerance is None:
            tolerance = max(self._ratio * self._min_size, least)
        self._tolerance = check_amount("tolerance", tolerance)
        if self._tolerance < least:
            raise ValueError(
                f"tolerance={tolerance} leaves no room to add or draw a single row at a ratio of "
                f"{ratio}. Make it at least {least:g}."
            )

    @property
    def ratio(self) -> float:
        """The rows drawn for each row added."""
        return self._ratio

    @property
    def tolerance(self) -> float:
        """How far either side may run ahead, in drawn rows."""
        return self._tolerance

    def __repr__(self) -> str:
        return (
            f"SamplesPerInsert({self._ratio:.10g}, min_size={self._min_size}, "
            f"tolerance={self._tolerance:.10g})"
        )

    def _room(self, counts: Counts, starved: bool, core: Core) -> int:
        return max(self._owed(counts), int(starved))

    def _owed(self, counts: Counts) -> int:
        allowed = math.floor(min((counts.sampled + self._tolerance) / self._ratio, sys.maxsize))
        return max(allowed - counts.inserted, self._min_size - counts.size, 0)

    def _allows(self, counts: Counts, rows: int) -> bool:
        return counts.size >= self._min_size and rows <= self._credit(counts)

    def _forgiven(self, counts: Counts) -> int:
        due = self._ratio * counts.inserted
        most_owed = max(self._tolerance, self._ratio * self._min_size)
        return (
            counts.sampled if -self._tolerance <= due - counts.sampled <= most_owed else round(due)
        )

    def _credit(self, counts: Counts) -> float:
        return self._ratio * counts.inserted + self._tolerance - counts.sampled

    def _check_draw(self, rows: int, least: int) -> None:
        if rows > 2 * self._tolerance:
            raise ValueError(
                f"{self!r} can never allow a batch of {rows} rows, which is more than twice its "
                f"tolerance. Draw smaller batches, or pass tolerance={rows} to the limiter."
            )

    def _describe(self, counts: Counts) -> str:
        drawable = int(self._credit(counts)) if counts.size >= self._min_size else 0
        return (
            f"{super()._describe(counts)}, so {self._owed(counts)} more may be added "
            f"and {drawable} more drawn"
        )


class Queue(Limiter):
    """Each row is drawn once, oldest first, and none is overwritten. Writers wait while it is full.

    The buffer must have `sampler=rbcore.Fifo()` and `max_uses=1`. Rows that no window can take
    stay, and in the end fill the queue: draw with `pad=True` unless each group is a whole number
    of windows. Each writer may have `max_pending_rows` more waiting outside, which grow as old.

    It has room for as many rows as have left it, whichever those were. Only with `n_step` above 1
    does a held step keep the room of those that its return needs.

    Args:
        size: how many rows it holds, taken ones included. By default, the buffer's capacity.
        lease: the seconds after which taken rows go back. By default there is no limit.

    Raises:
        ValueError: `size` or `lease` is not above 0.
    """

    def __init__(self, size: int | None = None, *, lease: float | None = None) -> None:
        super().__init__(1)
        self._size = None if size is None else check_count("size", size)
        self._lease = None if lease is None else check_amount("lease", lease)
        if self._lease == 0:
            raise ValueError("lease must be above 0 seconds. For no time limit, leave it out.")

    @property
    def lease(self) -> float | None:
        """The seconds after which taken rows go back; None for no limit."""
        return self._lease

    @property
    def size(self) -> int | None:
        """The most rows that wait to be drawn; None for the buffer's capacity."""
        return self._size

    def __repr__(self) -> str:
        given = [self._size, self._lease and f"lease={self._lease:g}"]
        return f"Queue({', '.join(str(each) for each in given if each)})"

    def _check(self, buffer: ArrayBuffer) -> None:
        buffer._core.check_queue()
        if self._size is not None and self._size > buffer.capacity:
            raise ValueError(
                f"{self!r} holds more rows than the buffer's capacity of {buffer.capacity}. "
                "Lower its size, or use a larger buffer."
            )

    def _room(self, counts: Counts, starved: bool, core: Core) -> int:
        # Slots are reused in a ring, and leases, windows and deletions free them out of turn.
        free = core.free_slots()
        return free if self._size is None else min(free, self._size - counts.size)

    def _room_in_gaps(self, counts: Counts, buffer: ArrayBuffer) -> int:
        return (self._size or buffer.capacity) - counts.size

    def _check_draw(self, rows: int, least: int) -> None:
        if self._size is not None and least > self._size:
            raise ValueError(
                f"{self!r} can never hold a batch of {least} rows. "
                "Draw smaller batches, or use a larger queue."
            )
