"""The sampling masses of `PriorityExperienceReplay`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbcore._samplers.sumtree import SumTree

_FAN_OUT = 32
_MOST_PENDING = 1024


class Masses:
    """A sum tree and a tree of minima. Writes wait for the next read, to go in as one batch."""

    def __init__(self, capacity: int) -> None:
        self._sums = SumTree(capacity)
        self._pending: dict[int, float] = {}
        self._minima: list[NDArray[np.float64]] = []
        while capacity > 1 or not self._minima:
            capacity = -(-capacity // _FAN_OUT)
            self._minima.append(np.full((capacity, _FAN_OUT), np.inf))

    def __reduce__(self) -> tuple[Any, ...]:
        masses = self.sums().masses
        slots = np.flatnonzero(masses)
        pending = dict(zip(slots.tolist(), masses[slots].tolist(), strict=True))
        return Masses, (len(masses),), {"_pending": pending}

    def set(self, slot: int, mass: float) -> None:
        self._pending[slot] = mass
        if len(self._pending) >= _MOST_PENDING:
            self._flush()

    def sums(self) -> SumTree:
        self._flush()
        return self._sums

    def smallest(self) -> float:
        """Return the least mass above zero: a record that is never drawn must not scale weights."""
        self._flush()
        return float(self._minima[-1].min())

    def _flush(self) -> None:
        if not self._pending:
            return
        nodes = np.fromiter(self._pending, np.int64)
        values = np.fromiter(self._pending.values(), np.float64)
        self._sums.set(nodes, values)
        values[values == 0] = np.inf
        for level in self._minima:
            level.reshape(-1)[nodes] = values
            nodes //= _FAN_OUT
            values = level[nodes].min(axis=1)
        self._pending.clear()
