"""How far a run has come, in whole epochs and within one."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
import torch

from training._events import Row, RunResult


@dataclasses.dataclass
class RunProgress:
    """How far a run has come, and what it measures. It is the same on every rank."""

    columns: list[str]
    best_column: str | None
    maximize: bool
    epoch: int
    steps: int = 0
    failures: int = 0
    best_epoch: int | None = None
    best_value: float | None = None
    history: list[Row] = dataclasses.field(default_factory=list)

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        table, history = saved["history"], []
        for values, empty in zip(table["values"].tolist(), table["empty"].tolist(), strict=True):
            cells = [None if blank else value for value, blank in zip(values, empty, strict=True)]
            history.append(dict(zip(saved["columns"], [int(values[0]), *cells[1:]], strict=True)))
        return cls(**{**saved, "history": history})

    def for_saving(self) -> dict[str, Any]:
        # Every checkpoint holds every row, and two tensors save far faster than as many dicts.
        cells = np.array([list(row.values()) for row in self.history], dtype=object)
        empty = np.equal(cells, np.array(None))
        values = np.where(empty, 0.0, cells).astype(np.float64)
        table = {"values": torch.from_numpy(values), "empty": torch.from_numpy(empty)}
        return {**vars(self), "history": table}

    @property
    def epochs_since_best(self) -> int:
        return len(self.history) if self.best_epoch is None else self.epoch - self.best_epoch

    def add(self, row: Row) -> float | None:
        """Complete an epoch, and return its value of the metric that `best` watches."""
        self.epoch = row["epoch"]
        self.history.append(row)
        value: float | None = None if self.best_column is None else row[self.best_column]
        if value is not None and self._beats_best(value):
            self.best_epoch, self.best_value = self.epoch, value
        return value

    def result(self, *, stopped: bool, suspended: bool) -> RunResult:
        return RunResult(
            history=self.history,
            epoch=self.epoch,
            steps=self.steps,
            failures=self.failures,
            best_epoch=self.best_epoch,
            best_value=self.best_value,
            stopped=stopped,
            suspended=suspended,
        )

    def _beats_best(self, value: float) -> bool:
        if self.best_value is None:
            return not math.isnan(value)
        return value > self.best_value if self.maximize else value < self.best_value


@dataclasses.dataclass
class Bookmark:
    """One rank's place within an epoch, between two groups of batches."""

    lr: float | None
    """The rate that the epoch began with."""
    steps_before: int
    passes: int = 0
    """The loaders that are done with. What follows is about the next one."""
    rounds: int = 0
    """The batches of the rank that has had the most."""
    batches: int = 0
    has_run_out: bool = False
    length: int | None = None
    generators: dict[str, Any] | None = None
    """As they were when the pass began."""
    loader_state: Any = None
    in_eval_mode: list[str] | None = None
    is_stopping: bool = False
    measured: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    """By loader: this epoch's measurements, of each rank that this one has taken over from."""

    def at_start_of(self, passes: int) -> "Bookmark":
        return Bookmark(self.lr, self.steps_before, passes)
