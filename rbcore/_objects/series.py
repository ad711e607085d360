"""Records in order of arrival, found by position and removed anywhere in logarithmic time."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import compress
from typing import Any

from rbcore._objects.draws import draw
from rbcore._objects.pick import pick
from rbcore.buffer import BufferedData


class Series:
    """A list sorted by serial number, in which a removed record leaves None.

    Removing the oldest only moves `_head`. Any other removal leaves a hole, which a sparse Fenwick
    tree counts. Once half of the list is None, it is closed up, at a constant cost per removal.
    """

    __slots__ = ("_head", "_holes", "_popped", "_records", "_serials", "_span", "count")

    def __init__(self) -> None:
        self._restart([], [])

    def _restart(self, serials: list[int], records: list[Any]) -> None:
        self._serials = serials
        self._records = records
        self.count = len(records)
        self._head = 0  # the oldest record's slot
        self._popped = 0  # the empty slots that the tree does not count
        self._holes: dict[int, int] = {}
        self._span = 1  # the slots that the tree covers: a power of two

    def add(self, serial: int, record: BufferedData) -> None:
        if self._serials and serial <= self._serials[-1]:
            self._close_up()
            slot = bisect_left(self._serials, serial)
            self._serials.insert(slot, serial)
            self._records.insert(slot, record)
        else:
            self._serials.append(serial)
            self._records.append(record)
        self.count += 1

    def remove(self, serial: int) -> None:
        slot, records = self._slot_of(serial), self._records
        records[slot] = None
        self.count -= 1
        if 2 * self.count < len(records):
            self._close_up()
        elif slot == self._head:
            self._popped += 1
            while records[self._head] is None:
                self._head += 1
        else:
            self._count_hole(slot)

    def find(self, serial: int) -> BufferedData:
        record: BufferedData = self._records[self._slot_of(serial)]
        return record

    def position_of(self, serial: int) -> int:
        node = self._slot_of(serial)
        position = node - self._popped
        node = min(node, self._span)
        while node:
            position -= self._holes.get(node, 0)
            node &= node - 1
        return position

    def at(self, position: int) -> BufferedData:
        slot = self._head + position if self._is_dense() else self._slot_at(position)
        record: BufferedData = self._records[slot]
        return record

    def take(self, positions: Iterable[int]) -> list[BufferedData]:
        records, head = self._records, self._head
        if self._is_dense():
            return [records[head + position] for position in positions]
        return [records[self._slot_at(position)] for position in positions]

    def all(self) -> list[BufferedData]:
        return list(filter(None, self._records))

    def sample(self, count: int, replace: bool) -> list[BufferedData]:
        """Draw uniformly. The caller has checked that there are enough records."""
        if not replace and 4 * count > self.count:
            return self.take(draw(self.count, count, replace))
        # At most half of the slots are empty, so drawing again beats walking the tree.
        return pick(self._records, self._head, count, replace)

    def _is_dense(self) -> bool:
        return self._head + self.count == len(self._records)

    def _slot_of(self, serial: int) -> int:
        if self._serials[self._head] == serial:
            return self._head
        return bisect_left(self._serials, serial, self._head)

    def _slot_at(self, position: int) -> int:
        slot, left, step, holes = 0, position + self._popped, self._span, self._holes
        if left >= step - holes[step]:
            return left + holes[step]  # beyond every hole
        while step := step >> 1:
            filled = step - holes.get(slot + step, 0)
            if filled <= left:
                slot += step
                left -= filled
        return slot

    def _count_hole(self, slot: int) -> None:
        holes, node = self._holes, slot + 1
        while self._span < node:
            holes[2 * self._span] = holes.get(self._span, 0)
            self._span *= 2
        while node <= self._span:
            holes[node] = holes.get(node, 0) + 1
            node += node & -node

    def _close_up(self) -> None:
        if self._is_dense():
            del self._serials[: self._head], self._records[: self._head]
            self._restart(self._serials, self._records)
        else:
            self._restart(list(compress(self._serials, self._records)), self.all())
