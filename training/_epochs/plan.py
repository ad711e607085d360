"""What to run: the arguments of `EpochRunner`, which explains them, once they are checked."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from training._epochs.feeds import Loader
from training._epochs.scores import Score
from training._events import EpochEvent, StepEvent
from training._metrics.recorder import ErrorRecorder
from training._state.run import RunState
from training._trainer.stepper import Stepper
from training._watch import Watch


@dataclass(frozen=True, slots=True, kw_only=True)
class RunPlan:
    stepper: Stepper
    loaders: dict[str, Loader]
    train_loader: str
    recorder: ErrorRecorder
    scores: dict[tuple[str, str], Score]
    columns: list[str]
    best_column: str | None
    maximize: bool
    patience: int | None
    start_epoch: int
    epochs: int
    prefetch: int
    max_failures: int
    run_dir: Path | None
    resume: bool
    checkpoint_every: int | None
    checkpoint_every_steps: int | None
    state: RunState
    after_step: list[Callable[[StepEvent], object]]
    after_epoch: list[Callable[[EpochEvent], object]]
    watch: Watch

    def common_to_ranks(self) -> dict[str, Any]:
        """Return what has to be the same on all ranks."""
        return {
            "loaders": list(self.loaders),
            "metrics": self.recorder.names,
            "scores": list(self.scores),
            "train_loader": self.train_loader,
            "best": (self.best_column, self.maximize),
            "patience": self.patience,
            "epochs": (self.start_epoch, self.epochs),
            "max_failures": self.max_failures,
            "checkpoint_every_steps": self.checkpoint_every_steps,
            "state": self.state.names,
            **self.stepper.common_to_ranks(),
        }
