"""What a metric is. Metrics add up in float64, so batch sizes do not change them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from training._errors import SetupError, SetupTypeError, unknown
from training._events import Figures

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
    """One column of figures. Subclass it for a metric of your own.

    Each step is measured as a float64 array, the arrays of all steps and ranks are merged into
    one, and that gives the value. The metric itself keeps no state, so loaders can share it.

    Args:
        name: names the metric in `lc.csv` and in the runner's `best`.
        unit: shown beside the figures.
        scale: multiplies the value, as from eV to meV.

    Raises:
        SetupError: `name` is empty, or an argument has the wrong type.

    Example::

        import numpy as np
        from training import ErrorRecorder, Metric

        class MedianError(Metric):
            def measure(self, outputs, rows):
                return abs(outputs["pred"] - outputs["target"])

            def merge(self, parts):
                return np.concatenate(parts)

            def value(self, merged):
                return np.median(merged)

        recorder = ErrorRecorder([MedianError("Median", unit="eV")])
    """

    _suffix = ""
    _higher_is_better = False

    def __init__(self, name: str, *, unit: str | None = None, scale: float = 1.0) -> None:
        if not isinstance(name, str) or not name:
            kind = SetupError if isinstance(name, str) else SetupTypeError
            raise kind(f"a metric's name must be a non-empty string, not {name!r}.")
        self.name = name + self._suffix
        self.unit = None if unit is None else self._text("unit", unit)
        self.scale = self._number("scale", scale)

    @abstractmethod
    def measure(self, outputs: Outputs, rows: float) -> Any:
        """Return what one step contributes: numbers, an array or a tensor, which is copied.

        Args:
            outputs: what the step returned.
            rows: the step's `"rows"` output, or else the length of its batch's first array.

        Raises:
            SetupError: an output is missing, or has a shape or a value that does not fit.
        """

    def merge(self, parts: list[Floats]) -> Floats:
        """Return one array that stands for all `parts`: by default, their sum.

        Args:
            parts: arrays from `measure`, on any rank, or from earlier merges. A metric that keeps
                every row returns `np.concatenate(parts)`.

        Raises:
            SetupError: the parts differ in shape, so the default cannot add them up.
        """
        if len(shapes := {part.shape for part in parts}) > 1:
            raise SetupError(
                f"metric {self.name!r} cannot add up measurements of the shapes {sorted(shapes)}. "
                "Return sums from measure(), or override merge()."
            )
        return np.asarray(np.sum(parts, axis=0))

    @abstractmethod
    def value(self, merged: Floats) -> float | None:
        """Return the figure before scaling, or `None` to leave the cell empty.

        It is not called if no step was measured. An error that it raises ends the run.

        Args:
            merged: the array that stands for every step of the pass.
        """

    @property
    def _needs(self) -> tuple[str, ...]:
        """The metrics that `_figure` reads."""
        return ()

    def _figure(self, merged: Floats | None, earlier: Figures) -> float | None:
        return None if merged is None else self.value(merged)

    def _text(self, setting: str, given: object) -> str:
        if not isinstance(given, str):
            raise SetupTypeError(
                f"metric {self.name!r}: {setting} must be a string, not {given!r}."
            )
        return given

    def _number(self, setting: str, given: Any) -> float:
        message = f"metric {self.name!r}: {setting} must be a finite number, not {given!r}."
        if isinstance(given, bool) or not hasattr(given, "__float__"):
            raise SetupTypeError(message)
        if not math.isfinite(given):
            raise SetupError(message)
        return float(given)


class Derived(Metric):
    """A metric that takes nothing from the steps, and overrides `_figure` instead."""

    def measure(self, outputs: Outputs, rows: float) -> tuple[()]:
        return ()

    def value(self, merged: Floats) -> None:
        return None


class Average(Metric):
    """A metric that measures a sum and a count."""

    def value(self, merged: Floats) -> float | None:
        total, count = merged.tolist()
        return self._finish(total / count) if count else None

    def _finish(self, mean: float) -> float:
        return mean
