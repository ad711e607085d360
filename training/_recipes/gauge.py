"""Columns of lc.csv that come from the recipe, rather than from the steps' outputs."""

from collections.abc import Callable

import numpy as np

from training._events import Figures
from training._metrics.base import Derived, Floats, Metric, Outputs
from training._recipes.ranks import Place


class Gauge(Derived):
    """Calls `read` on the run's thread at the end of each pass. Only rank 0's value counts."""

    def __init__(self, name: str, read: Callable[[], float]) -> None:
        super().__init__(name)
        self._read = read

    def _figure(self, merged: Floats | None, earlier: Figures) -> float:
        return self._read()


class Total(Metric):
    """The sum over ranks of a count that never falls, as `read` gave it at the last step."""

    def __init__(self, name: str, read: Callable[[], int], place: Place) -> None:
        super().__init__(name)
        self._read = read
        self._place = place

    def measure(self, outputs: Outputs, rows: float) -> Floats:
        counts = np.zeros(self._place.size)
        counts[self._place.rank] = self._read()
        return counts

    def merge(self, parts: list[Floats]) -> Floats:
        return np.asarray(np.max(parts, axis=0))

    def value(self, merged: Floats) -> float:
        return float(merged.sum())
