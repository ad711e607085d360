"""Metrics over a step's outputs. They add up in float64, so batch sizes do not change them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from training._errors import SetupError, unknown

Outputs = Mapping[str, Any]
Floats = NDArray[np.float64]


def output(outputs: Outputs, key: str) -> Any:
    """Return one of a step's outputs, or refuse the key."""
    if key not in outputs:
        raise unknown("step output", key, outputs)
    return outputs[key]


def as_floats(value: Any) -> Floats:
    """Return a tensor, an array or a number as a float64 array of its own."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return np.array(value, dtype=np.float64)


class Metric(ABC):
    """One column of figures. Each pass over a loader updates a fresh deep copy of it."""

    suffix = ""

    def __init__(self, name: str, *, unit: str | None = None, scale: float = 1.0) -> None:
        if not isinstance(name, str) or not name:
            raise SetupError(f"a metric's name must be a non-empty string, not {name!r}.")
        self.name = name + self.suffix
        self.unit = unit
        self.scale = float(scale)

    @property
    def needs(self) -> tuple[str, ...]:
        """The metrics that `value` reads."""
        return ()

    @abstractmethod
    def update(self, outputs: Outputs, rows: float) -> None:
        """Count one step, whose batch had `rows` rows."""

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Count all that another copy of this metric has counted."""

    @abstractmethod
    def value(self, earlier: Mapping[str, float | None]) -> float | None:
        """Return the figure before scaling, or `None` if nothing was counted."""


class Average(Metric):
    """A metric whose whole state is a sum and a count."""

    total = 0.0
    count = 0.0

    @abstractmethod
    def measure(self, outputs: Outputs, rows: float) -> tuple[float, float]:
        """Return one step's sum and count."""

    def finish(self, mean: float) -> float:
        return mean

    def update(self, outputs: Outputs, rows: float) -> None:
        total, count = self.measure(outputs, rows)
        self.total += total
        self.count += count

    def merge(self, other: Self) -> None:
        self.total += other.total
        self.count += other.count

    def value(self, earlier: Mapping[str, float | None]) -> float | None:
        return self.finish(self.total / self.count) if self.count else None


class Mean(Average):
    """The mean of the output `key`.

    A scalar is taken as its batch's mean, and weighs as many rows as the batch has: the step's
    `"rows"` output, or else the length of the first array in the batch.
    """

    def __init__(self, name: str, key: str, *, unit: str | None = None, scale: float = 1.0) -> None:
        super().__init__(name, unit=unit, scale=scale)
        self._key = key

    def measure(self, outputs: Outputs, rows: float) -> tuple[float, float]:
        value = output(outputs, self._key)
        if isinstance(value, torch.Tensor) and value.ndim == 0:
            return value.item() * rows, rows
        values = as_floats(value)
        if values.ndim == 0:
            return float(values) * rows, rows
        return float(values.sum()), values.size


class _PredictionError(Average):
    def __init__(
        self,
        name: str,
        prediction: str,
        target: str,
        *,
        unit: str | None = None,
        scale: float = 1.0,
    ) -> None:
        super().__init__(name, unit=unit, scale=scale)
        self._prediction = prediction
        self._target = target

    def _pair(self, outputs: Outputs) -> tuple[Floats, Floats]:
        prediction = as_floats(output(outputs, self._prediction))
        target = as_floats(output(outputs, self._target))
        if prediction.shape != target.shape:
            raise SetupError(
                f"metric {self.name!r}: {self._prediction!r} has shape {prediction.shape}, but "
                f"{self._target!r} has {target.shape}. Return both in one shape."
            )
        return prediction, target

    def _labelled_errors(self, outputs: Outputs) -> Floats:
        prediction, target = self._pair(outputs)
        return np.asarray((prediction - target)[~np.isnan(target)])


class RMSE(_PredictionError):
    """The root mean square length of the error vectors, which lie along the last axis.

    A 1-D prediction is one scalar a row. A vector with a NaN in its target is left out.
    """

    suffix = "_RMSE"

    def measure(self, outputs: Outputs, rows: float) -> tuple[float, float]:
        prediction, target = self._pair(outputs)
        unlabelled = np.isnan(target).any(axis=-1) if target.ndim > 1 else np.isnan(target)
        errors = (prediction - target)[~unlabelled]
        return float(np.square(errors).sum()), len(errors)

    def finish(self, mean: float) -> float:
        return math.sqrt(mean)


class ComponentRMSE(_PredictionError):
    """The root mean square error of single components. Those with a NaN target are left out."""

    suffix = "_ComponentRMSE"

    def measure(self, outputs: Outputs, rows: float) -> tuple[float, float]:
        errors = self._labelled_errors(outputs)
        return float(np.square(errors).sum()), errors.size

    def finish(self, mean: float) -> float:
        return math.sqrt(mean)


class MAE(_PredictionError):
    """The mean absolute error of single components. Those with a NaN target are left out."""

    suffix = "_MAE"

    def measure(self, outputs: Outputs, rows: float) -> tuple[float, float]:
        errors = self._labelled_errors(outputs)
        return float(np.abs(errors).sum()), errors.size


class WeightedTotal(Metric):
    """A weighted sum of metrics listed before it, as reported: `{"Energy_RMSE": 1.0, ...}`.

    It is empty when any of them is: a sum with a term missing would pass for an improvement.
    """

    def __init__(
        self,
        name: str,
        weights: Mapping[str, float],
        *,
        unit: str | None = None,
        scale: float = 1.0,
    ) -> None:
        super().__init__(name, unit=unit, scale=scale)
        if not weights:
            raise SetupError(f"metric {name!r} has no weights. Name at least one other metric.")
        self._weights = {term: float(weight) for term, weight in weights.items()}

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(self._weights)

    def update(self, outputs: Outputs, rows: float) -> None:
        """Its terms do the counting."""

    def merge(self, other: Self) -> None:
        """Its terms do the counting."""

    def value(self, earlier: Mapping[str, float | None]) -> float | None:
        total = 0.0
        for term, weight in self._weights.items():
            if (figure := earlier[term]) is None:
                return None
            total += weight * figure
        return total
