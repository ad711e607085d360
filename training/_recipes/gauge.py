"""A column of lc.csv that is read once an epoch, rather than gathered from the steps."""

from collections.abc import Callable

from training._events import Figures
from training._metrics import Derived, Floats


class Gauge(Derived):
    """Calls `read` on the run's thread, at the end of each pass over a loader."""

    def __init__(self, name: str, read: Callable[[], float]) -> None:
        super().__init__(name)
        self._read = read

    def _figure(self, merged: Floats | None, earlier: Figures) -> float:
        return self._read()
