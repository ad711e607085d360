"""The set of metrics that a run records for each loader."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from training._errors import SetupError, SetupTypeError, unknown
from training._events import Figures
from training._metrics.base import Floats, Metric, Outputs, as_floats
from training._metrics.metrics import Mean, metric_from_settings
from training._metrics.rows import count_rows

Pack = list[Floats | None]
"""Each metric's merged measurements, or `None` if it has none."""

_MERGE_EVERY = 128


class ErrorRecorder:
    """The metrics to record. Each loader is counted by itself, afresh each epoch.

    Metrics add up in float64, so uneven batches and ranks give the figure of the whole set.

    Args:
        metrics: each a `Metric`, or a built-in one as plain settings, such as a TOML file gives:
            its class's name as `"kind"`, and its arguments.

    Raises:
        SetupError: a name is unknown or used twice, or a setting is missing or of the wrong type.

    Example::

        from training import ErrorRecorder, Mean

        energy = {"kind": "MAE", "name": "Energy", "prediction": "pred", "target": "target"}
        recorder = ErrorRecorder([Mean("Loss", "loss"), energy])
        assert recorder.names == ["Loss", "Energy_MAE"]
    """

    def __init__(self, metrics: Iterable[Metric | Mapping[str, Any]]) -> None:
        if isinstance(metrics, Mapping | str) or not isinstance(metrics, Iterable):
            raise SetupTypeError(f"metrics must be a list (in TOML, [[metrics]]), not {metrics!r}.")
        self._metrics: dict[str, Metric] = {}
        for given in metrics:
            metric = metric_from_settings(given) if isinstance(given, Mapping) else given
            if not isinstance(metric, Metric):
                raise SetupTypeError(f"{metric!r} is not a metric. Use one such as training.Mean.")
            if not hasattr(metric, "scale"):
                raise SetupError(f"{type(metric).__name__} must call super().__init__(name).")
            if metric.name in self._metrics:
                raise SetupError(f"two metrics are called {metric.name!r}. Rename one.")
            for term in metric._needs:
                if term not in self._metrics:
                    raise unknown(f"metric before {metric.name!r}", term, self._metrics)
            self._metrics[metric.name] = metric

    @property
    def names(self) -> list[str]:
        """The metrics' names, as `best=` and the columns of `lc.csv` spell them."""
        return list(self._metrics)

    def _measurements(self, state: Sequence[Any] | None = None) -> "Measurements":
        return Measurements(list(self._metrics.values()), state)


class Measurements:
    """The measurements of one pass over one loader, from the start or from a saved `state`."""

    def __init__(self, metrics: list[Metric], state: Sequence[Any] | None) -> None:
        self._columns = [_MetricParts(metric) for metric in metrics]
        if state is not None:
            for column, saved in zip(self._columns, state, strict=True):
                column.load(*saved)

    def measure(self, batch: Any, outputs: Outputs) -> list[Floats]:
        """Return what one step would `add`."""
        rows = count_rows(batch, outputs)
        return [_measure(column.metric, outputs, rows) for column in self._columns]

    def add(self, parts: list[Floats]) -> None:
        for column, part in zip(self._columns, parts, strict=True):
            column.add(part)

    def weighs_by_rows(self, outputs: Outputs) -> bool:
        """Whether the count of a step's rows changes a built-in figure."""
        means = (column.metric for column in self._columns if isinstance(column.metric, Mean))
        return any(np.ndim(outputs.get(mean._key, ())) == 0 for mean in means)

    def state(self) -> list[Any]:
        return [column.state() for column in self._columns]

    def pack(self) -> Pack:
        """Return all measurements, for `figures` on any rank."""
        return [column.merged() for column in self._columns]

    def figures(self, packs: Iterable[Pack] | None = None) -> Figures:
        """Return the figures of this pass, or else of all the passes that `packs` came from."""
        packs = [self.pack()] if packs is None else packs
        figures: Figures = {}
        for column, *parts in zip(self._columns, *packs, strict=True):
            metric, gathered = column.metric, _MetricParts(column.metric)
            for part in parts:
                if part is not None:
                    gathered.add(part.copy())  # A metric's `merge` may write to its parts.
            value = metric._figure(gathered.merged(), figures)
            figures[metric.name] = None if value is None else float(value) * metric.scale
        return figures


class _MetricParts:
    """One metric's measurements, merged now and then so that sums stay small."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self._parts: list[Floats] = []
        self._size = 0

    def add(self, part: Floats) -> None:
        self._parts.append(part)
        self._size += part.size
        # A metric that keeps every row waits until it has doubled, or merging would be quadratic.
        if len(self._parts) >= _MERGE_EVERY and self._size >= 2 * self._parts[0].size:
            self.merged()

    def state(self) -> tuple[Floats, list[tuple[int, ...]]]:
        """The parts stay unmerged, since the order of a sum changes its last bits."""
        flat = np.concatenate([np.empty(0), *(part.ravel() for part in self._parts)])
        return flat, [part.shape for part in self._parts]

    def load(self, flat: Floats, shapes: list[tuple[int, ...]]) -> None:
        for shape in shapes:
            end = self._size + math.prod(shape)
            self._parts.append(flat[self._size : end].reshape(shape).copy())
            self._size = end

    def merged(self) -> Floats | None:
        if not self._parts:
            return None
        if len(self._parts) > 1:
            self._parts = [as_floats(self.metric.merge(self._parts))]
        self._size = self._parts[0].size
        return self._parts[0]


def _measure(metric: Metric, outputs: Outputs, rows: float) -> Floats:
    try:
        measured = metric.measure(outputs, rows)
    except KeyError as error:
        if error.args and isinstance(key := error.args[0], str) and key not in outputs:
            raise unknown("step output", key, outputs) from error
        raise
    if measured is None:  # NumPy would take it for NaN.
        raise SetupError(f"measure() of metric {metric.name!r} returned None. Return numbers.")
    if isinstance(measured, list | tuple):
        measured = [part if type(part) in (float, int) else as_floats(part) for part in measured]
    return as_floats(measured)
