"""A column of lc.csv that is read once an epoch, rather than gathered from the steps."""

from collections.abc import Callable, Mapping

from training._metrics import Metric, Outputs


class Gauge(Metric):
    """Calls `read` on the run's thread, at the end of each pass over a loader."""

    def __init__(self, name: str, read: Callable[[], float]) -> None:
        super().__init__(name)
        # Each pass copies its metrics. A function is copied as itself, a bound method is not.
        self._read: Callable[[], float] = lambda: read()

    def update(self, outputs: Outputs, rows: float) -> None:
        """The steps have no say."""

    def merge(self, other: Metric) -> None:
        """This process's reading stands."""

    def value(self, earlier: Mapping[str, float | None]) -> float:
        return self._read()
