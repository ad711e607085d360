"""What callbacks receive, and what a run returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]
"""One row of `lc.csv`, by column. An empty cell is `None`."""

Figures = dict[str, float | None]
"""One loader's metrics over one epoch, by name. `None` means that nothing was counted."""


@dataclass(slots=True)
class StepEvent:
    """An update that has reached the model. Skipped ones have none.

    Every rank sees every step. On one whose shard has run out, `batch` is `None` and `outputs`
    is empty. Under `accumulate`, both are those of the group's last batch that did not fail.
    """

    epoch: int
    """The number of this epoch."""
    step: int
    """The training steps of the whole run so far, this one included."""
    batch: Any = field(repr=False)
    """The batch that the step was given."""
    outputs: Mapping[str, Any] = field(repr=False)
    """What the step returned."""
    stop: Callable[[], None] = field(repr=False)
    """Ends the run, as `EpochRunner.stop` does."""
    rank: int = 0
    """The rank that runs this callback."""
    lr: float | None = None
    """The rate of this update, in the optimizer's first group."""
    grad_norm: float | None = None
    """The norm of all gradients before clipping, if the trainer has an optimizer."""


@dataclass(slots=True)
class EpochEvent:
    """An epoch whose loaders have all run, and whose checkpoint is about to be written."""

    epoch: int
    """The number of this epoch."""
    step: int
    """The training steps of the whole run so far."""
    row: Row
    """This epoch's row of `lc.csv`, by column. An empty cell is `None`."""
    metrics: Mapping[str, Figures]
    """The figures of `row`, by loader and then by metric."""
    is_best: bool
    """Whether this epoch has a new best value of the runner's `best`."""
    seconds: float
    """How long the epoch has taken."""
    stop: Callable[[], None] = field(repr=False)
    """Ends the run, as `EpochRunner.stop` does."""
    rank: int = 0
    """The rank that runs this callback."""


@dataclass(frozen=True, slots=True)
class RunResult:
    """How a run ended. It covers the epochs before a resume too."""

    history: list[Row] = field(repr=False)
    """One dict for each row of `lc.csv`."""
    epoch: int
    """The last completed epoch."""
    steps: int
    """The training steps of the whole run."""
    failures: int
    """The steps that were skipped."""
    best_epoch: int | None
    """The epoch with the best value of the runner's `best`, if there is one."""
    best_value: float | None
    """The value of `best` in that epoch."""
    stopped: bool
    """Whether `stop` was called, or `patience` has run out."""
    suspended: bool = False
    """Whether `suspend` has ended the run before its last epoch was complete."""
