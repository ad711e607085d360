"""Each window's predictions, in a file of their own, so that checkpoints do not grow with them."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from aionet._internal import replacing
from training._errors import RunFailed
from training._metrics.base import Floats, Metric, Outputs, as_floats
from training._metrics.metrics import AUC, LogLoss
from training._metrics.recorder import ErrorRecorder

FORMAT = 1


def quality_metrics() -> list[Metric]:
    return [AUC("Click", "logit", "label"), LogLoss("Click", "logit", "label", logits=True)]


class Predictions(Metric):
    """Counts a pass's rows. It is a metric because that brings all ranks' rows to rank 0."""

    def __init__(self, run_dir: Path) -> None:
        super().__init__("Rows")
        self._folder = run_dir / "predictions"
        self._scored: Floats | None = None

    def measure(self, outputs: Outputs, rows: float) -> Floats:
        return np.array([as_floats(outputs["logit"]), as_floats(outputs["label"])])

    def merge(self, parts: list[Floats]) -> Floats:
        return np.concatenate(parts, axis=1)

    def value(self, merged: Floats) -> float:
        if self._scored is None:  # An epoch's first pass is the one that scores.
            self._scored = merged
        return float(merged.shape[1])

    def save(self, begin_time: str) -> None:
        """Store what this epoch has scored. The checkpoint follows, so a resume finds no gap."""
        logits, labels = np.empty((2, 0)) if self._scored is None else self._scored
        self._scored = None
        self._folder.mkdir(exist_ok=True)
        with replacing(self._path(begin_time)) as file:
            np.savez(file, format=FORMAT, logit=logits.astype("f4"), label=labels.astype("u1"))

    def figures(self, begin_times: Iterable[str]) -> dict[str, object]:
        """Return the figures of these windows together, as the result line names them."""
        measurements, rows = ErrorRecorder(quality_metrics())._measurements(), 0
        for outputs in map(self._load, begin_times):
            measurements.add(measurements.measure(None, outputs))
            rows += len(outputs["label"])
        auc, log_loss = measurements.figures().values()
        return {"auc": auc, "log_loss": log_loss, "rows_scored": rows}

    def _load(self, begin_time: str) -> Outputs:
        path = self._path(begin_time)
        try:
            with path.open("rb") as file, np.load(file) as saved:
                if saved["format"] > FORMAT:
                    raise RunFailed(f"{str(path)!r} has a newer format. Upgrade aionet-rl.")
                return {key: saved[key] for key in ("logit", "label")}
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise RunFailed(
                f"the run is saved, but its result needs {str(path)!r}, which is missing or "
                "damaged. Resume with a later score_from."
            ) from error

    def _path(self, begin_time: str) -> Path:
        return self._folder / f"{begin_time}.npz"
