"""The set of metrics that a run records for each loader."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from training._errors import SetupError, unknown
from training._events import Figures
from training._metrics import Metric, Outputs


class ErrorRecorder:
    """The metrics to record. Each loader counts in its own copy of them, afresh each epoch."""

    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics: dict[str, Metric] = {}
        for metric in metrics:
            if not isinstance(metric, Metric):
                raise SetupError(f"{metric!r} is not a metric. Use one such as training.Mean.")
            if metric.name in self._metrics:
                raise SetupError(f"two metrics are called {metric.name!r}. Rename one.")
            for term in metric.needs:
                if term not in self._metrics:
                    raise unknown(f"metric before {metric.name!r}", term, self._metrics)
            self._metrics[metric.name] = metric

    @property
    def names(self) -> list[str]:
        """The metrics' names, as `best=` and the columns of `lc.csv` spell them."""
        return list(self._metrics)

    def _tally(self) -> "Tally":
        return Tally(copy.deepcopy(list(self._metrics.values())))


class Tally:
    """The metrics of one pass over one loader."""

    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def update(self, batch: Any, outputs: Outputs) -> None:
        rows = outputs.get("rows")
        if rows is None:
            rows = _leading_length(batch) or _leading_length(outputs) or 1
        for metric in self._metrics:
            metric.update(outputs, float(rows))

    def merge(self, other: "Tally") -> None:
        for mine, theirs in zip(self._metrics, other._metrics, strict=True):
            mine.merge(theirs)

    def figures(self) -> Figures:
        figures: Figures = {}
        for metric in self._metrics:
            value = metric.value(figures)
            figures[metric.name] = None if value is None else float(value * metric.scale)
        return figures


def _leading_length(value: Any) -> int:
    """Return the length of the first array within `value`, or 0 if it holds none."""
    if shape := getattr(value, "shape", None):
        return int(shape[0])
    if isinstance(value, Mapping):
        value = value.values()
    elif not isinstance(value, list | tuple):
        return 0
    for part in value:
        if length := _leading_length(part):
            return length
    return 0
