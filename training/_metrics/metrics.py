"""The built-in metrics."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from training._errors import SetupError, flag, unknown
from training._events import Figures
from training._metrics.base import Average, Derived, Floats, Metric, Outputs, as_floats, output


class Mean(Average):
    """The mean of the output `key`.

    A scalar is taken as its batch's mean, and weighs as many rows as the batch has: the step's
    `"rows"` output, or else the length of the first array in the batch. Where that is a guess, as
    when a batch of graphs has arrays of different lengths, the run warns once.

    Args:
        name: what the metric is called.
        key: the key of one of the step's outputs.
        unit, scale: as for `Metric`.

    Raises:
        SetupError: an argument has the wrong type. A run raises it if the output is missing.
    """

    def __init__(self, name: str, key: str, *, unit: str | None = None, scale: float = 1.0) -> None:
        super().__init__(name, unit=unit, scale=scale)
        self._key = self._text("key", key)

    def measure(self, outputs: Outputs, rows: float) -> tuple[float, float]:
        value = output(outputs, self._key)
        if isinstance(value, torch.Tensor) and value.ndim == 0:
            return value.item() * rows, rows
        values = as_floats(value)
        if values.ndim == 0:
            return float(values) * rows, rows
        return float(values.sum()), values.size


class _Comparison(Metric):
    """A metric of a prediction and its target."""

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
        self._prediction = self._text("prediction", prediction)
        self._target = self._text("target", target)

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

    def _labelled_classes(self, outputs: Outputs) -> tuple[Floats, NDArray[np.bool_]]:
        """Return the labelled predictions, flat, and whether each belongs to class 1."""
        prediction, target = self._pair(outputs)
        labelled = ~np.isnan(target)
        target = target[labelled]
        if (odd := target[(target != 0) & (target != 1)]).size:
            raise SetupError(
                f"metric {self.name!r}: {self._target!r} holds {odd[0]:g}. "
                "Give 0 or 1, or NaN for a row without a label."
            )
        return prediction[labelled], target == 1


class RMSE(_Comparison, Average):
    """The root mean square length of the error vectors, which lie along the last axis.

    A 1-D prediction is one scalar a row. A vector with a NaN in its target is left out.

    Args:
        name: the metric is called `<name>_RMSE`.
        prediction, target: the keys of two of the step's outputs, which have one shape.
        unit, scale: as for `Metric`.

    Raises:
        SetupError: an argument has the wrong type. A run raises it if the shapes differ.
    """

    _suffix = "_RMSE"

    def measure(self, outputs: Outputs, rows: float) -> tuple[float, float]:
        prediction, target = self._pair(outputs)
        unlabelled = np.isnan(target).any(axis=-1) if target.ndim > 1 else np.isnan(target)
        errors = (prediction - target)[~unlabelled]
        return float(np.square(errors).sum()), len(errors)

    def _finish(self, mean: float) -> float:
        return math.sqrt(mean)


class ComponentRMSE(_Comparison, Average):
    """The root mean square error of single components. Those with a NaN target are left out.

    Args:
        name: the metric is called `<name>_ComponentRMSE`.
        prediction, target: the keys of two of the step's outputs, which have one shape.
        unit, scale: as for `Metric`.

    Raises:
        SetupError: an argument has the wrong type. A run raises it if the shapes differ.
    """

    _suffix = "_ComponentRMSE"

    def measure(self, outputs: Outputs, rows: float) -> tuple[float, float]:
        errors = self._labelled_errors(outputs)
        return float(np.square(errors).sum()), errors.size

    def _finish(self, mean: float) -> float:
        return math.sqrt(mean)


class MAE(_Comparison, Average):
    """The mean absolute error of single components. Those with a NaN target are left out.

    Args:
        name: the metric is called `<name>_MAE`.
        prediction, target: the keys of two of the step's outputs, which have one shape.
        unit, scale: as for `Metric`.

    Raises:
        SetupError: an argument has the wrong type. A run raises it if the shapes differ.
    """

    _suffix = "_MAE"

    def measure(self, outputs: Outputs, rows: float) -> tuple[float, float]:
        errors = self._labelled_errors(outputs)
        return float(np.abs(errors).sum()), errors.size


class Accuracy(_Comparison, Average):
    """The share of rows whose highest score, along the last axis, is that of the target class.

    A target is a class's number from 0, or NaN for a row that is left out. Of equal scores, the
    first counts.

    Args:
        name: the metric is called `<name>_Accuracy`.
        prediction, target: the keys of the step's scores, and of its rows' classes.
        ignore: another target that leaves its row out, such as a language model's -100.
        unit, scale: as for `Metric`.

    Raises:
        SetupError: an argument has the wrong type. A run raises it if the shapes do not fit,
            or a target is no class.
    """

    _suffix = "_Accuracy"
    _higher_is_better = True

    def __init__(
        self,
        name: str,
        prediction: str,
        target: str,
        *,
        ignore: int | None = None,
        unit: str | None = None,
        scale: float = 1.0,
    ) -> None:
        super().__init__(name, prediction, target, unit=unit, scale=scale)
        self._ignore = math.nan if ignore is None else self._number("ignore", ignore)

    def measure(self, outputs: Outputs, rows: float) -> tuple[float, float]:
        scores, target = output(outputs, self._prediction), as_floats(output(outputs, self._target))
        if not isinstance(scores, torch.Tensor):
            scores = torch.from_numpy(as_floats(scores))
        if not scores.ndim or scores.shape[:-1] != target.shape or scores.shape[-1] < 2:
            raise SetupError(
                f"metric {self.name!r}: {self._prediction!r} has shape {tuple(scores.shape)}, and "
                f"{self._target!r} has {target.shape}. Return a score for each of two or more "
                "classes along the last axis, and one class's number for each row."
            )
        labelled, classes = ~np.isnan(target) & (target != self._ignore), scores.shape[-1]
        target = target[labelled]
        if (odd := target[(target < 0) | (target >= classes) | (target != target.round())]).size:
            raise SetupError(
                f"metric {self.name!r}: {self._target!r} holds {odd[0]:g}. "
                f"Give a class from 0 to {classes - 1}, or NaN for a row without a label, "
                "or name that label with ignore=."
            )
        # Reduced where they are: with many classes, a float64 copy would cost more than the step.
        highest, chosen = (as_floats(part)[labelled] for part in scores.detach().max(dim=-1))
        right = math.nan if np.isnan(highest).any() else float((chosen == target).sum())
        return right, target.size


class AUC(_Comparison):
    """The chance that a row of class 1 is scored above one of class 0. A tie counts half.

    It is exact, so it keeps every distinct score of a pass. It is empty unless both classes occur.

    Args:
        name: the metric is called `<name>_AUC`.
        prediction, target: the keys of the step's scores, and of its labels. A label is 0 or 1, or
            NaN for a row that is left out.
        unit, scale: as for `Metric`.

    Raises:
        SetupError: an argument has the wrong type. A run raises it if the shapes differ, or a
            target is anything else.
    """

    _suffix = "_AUC"
    _higher_is_better = True

    def measure(self, outputs: Outputs, rows: float) -> Floats:
        scores, positive = self._labelled_classes(outputs)
        return np.array([scores, ~positive, positive])

    def merge(self, parts: list[Floats]) -> Floats:
        # Each distinct score in rising order, over its counts of class 0 and class 1.
        scores, *counts = np.concatenate(parts, axis=1)
        distinct, places = np.unique(scores, return_inverse=True)
        return np.array([distinct, *(np.bincount(places, count) for count in counts)])

    def value(self, merged: Floats) -> float | None:
        scores, negatives, positives = self.merge([merged])  # A lone part was never merged.
        if not (pairs := negatives.sum() * positives.sum()):
            return None
        if np.isnan(scores[-1]):
            return math.nan
        return float((positives * (negatives.cumsum() - negatives / 2)).sum() / pairs)


class LogLoss(_Comparison, Average):
    """The mean of minus the natural logarithm of the probability given to the true class.

    Nothing is clipped, so a certain prediction that is wrong makes it infinite.

    Args:
        name: the metric is called `<name>_LogLoss`.
        prediction, target: the keys of the step's probabilities of class 1, and of its labels. A
            label is 0 or 1, or NaN for a row that is left out.
        logits: whether the prediction is the log-odds of class 1, and not its probability.
        unit, scale: as for `Metric`.

    Raises:
        SetupError: an argument has the wrong type. A run raises it if the shapes differ, or a
            label or a probability is out of range.
    """

    _suffix = "_LogLoss"

    def __init__(
        self,
        name: str,
        prediction: str,
        target: str,
        *,
        logits: bool = False,
        unit: str | None = None,
        scale: float = 1.0,
    ) -> None:
        super().__init__(name, prediction, target, unit=unit, scale=scale)
        self._logits = flag(f"metric {self.name!r}: logits", logits)

    def measure(self, outputs: Outputs, rows: float) -> tuple[float, float]:
        prediction, positive = self._labelled_classes(outputs)
        if not self._logits and (odd := prediction[(prediction < 0) | (prediction > 1)]).size:
            raise SetupError(
                f"metric {self.name!r}: {self._prediction!r} holds {odd[0]:g}, which is no "
                "probability. For log-odds, pass logits=True."
            )
        with np.errstate(divide="ignore", invalid="ignore"):
            if self._logits:
                losses = np.logaddexp(0.0, np.where(positive, -prediction, prediction))
            else:
                losses = -np.where(positive, np.log(prediction), np.log1p(-prediction))
        return float(losses.sum()), losses.size


class WeightedTotal(Derived):
    """A weighted sum of metrics listed before it, each with its own `scale` applied.

    It is empty when any of them is: a sum with a term missing would pass for an improvement.

    Args:
        name: what the metric is called.
        weights: a number for each term, by its whole name, as in `{"Energy_RMSE": 1.0}`.
        unit, scale: as for `Metric`.

    Raises:
        SetupError: `weights` is empty, or an argument has the wrong type.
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
        if not isinstance(weights, Mapping) or not weights:
            raise SetupError(
                f"metric {name!r} has no weights. Map at least one other metric's name to a number."
            )
        self._weights = {
            term: self._number(f"the weight of {term!r}", weight)
            for term, weight in weights.items()
        }

    @property
    def _needs(self) -> tuple[str, ...]:
        return tuple(self._weights)

    def _figure(self, merged: Floats | None, earlier: Figures) -> float | None:
        total = 0.0
        for term, weight in self._weights.items():
            if (figure := earlier[term]) is None:
                return None
            total += weight * figure
        return total


_KINDS = {
    kind.__name__: kind
    for kind in (Mean, RMSE, ComponentRMSE, MAE, Accuracy, AUC, LogLoss, WeightedTotal)
}


def metric_from_settings(settings: Mapping[str, Any]) -> Metric:
    """Return the built-in metric that `"kind"` names, with the other entries as its arguments."""
    arguments = dict(settings)
    kind = arguments.pop("kind", None)
    if not isinstance(kind, str):
        raise SetupError(
            f'metric {dict(settings)!r} needs a "kind". '
            f"Choose from: {', '.join(map(repr, _KINDS))}."
        )
    if kind not in _KINDS:
        raise unknown("kind of metric", kind, _KINDS)
    parameters = inspect.signature(_KINDS[kind]).parameters
    for name in arguments:
        if name not in parameters:
            raise unknown(f"setting of {kind}", name, parameters)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise SetupError(f"metric {dict(settings)!r} lacks {name!r}. Add it.")
    metric: Metric = _KINDS[kind](**arguments)
    return metric
