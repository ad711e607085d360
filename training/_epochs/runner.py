"""The public runner. It checks its arguments into a `RunPlan`, for an `EpochLoop` to carry out."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from training._epochs.feeds import Loader, check_loader
from training._epochs.loop import EpochLoop, RunPlan
from training._errors import SetupError, SetupTypeError, flag, unknown, whole_number
from training._events import EpochEvent, RunResult, StepEvent
from training._folder.description import ColumnGuide, plain_config
from training._metrics.recorder import ErrorRecorder
from training._state.run import Registered, RunState
from training._trainer.trainer import Stepper, Trainer
from training._watch import Watch

Event = TypeVar("Event")
Callbacks = Callable[[Event], object] | Iterable[Callable[[Event], object]] | None


class EpochRunner:
    """Runs every loader once an epoch, in the order given, and trains on one of them.

    Steps, plain callbacks and checkpoints run on a thread of the run's own, so the event loop
    stays free. Async loaders and callbacks run on the loop. The thread waits for a callback that
    is async or returns an awaitable, so the model holds still meanwhile.

    Under torchrun, or in a process group, every rank must run, each on its own shards. The ranks
    step, skip, stop and fail together, and rank 0 alone uses `run_dir`.

    Args:
        loaders: by name, anything that can be iterated again each epoch, sync or async.
        epochs: the last epoch's number. It may be raised on resume, which extends no schedule.
        run_dir: where `lc.csv`, `errors.jsonl`, `config.toml` and checkpoints go, if anywhere.
        train_loader: the loader to train on; by default the first. The others are evaluated.
        best: the (loader, metric) whose improvement writes `checkpoint_best.pth`.
        maximize: whether a larger value of `best` is the better one. By default it is not, and
            an `Accuracy` or `AUC` is refused as `best`.
        checkpoint_every: keep `checkpoint_N.pth` for each epoch that is a multiple of this.
        resume: go on from the last completed epoch in `run_dir`, if there is one. Its optimizer
            and scheduler settings win over the trainer's, with a warning where they differ.
        start_epoch: the first epoch's number, when not resuming.
        config: settings to keep in `config.toml` and in each checkpoint.
        prefetch: how many batches are prepared ahead of the step. Never across epochs.
        max_failures: how many failed steps the whole run may skip.
        state: by name, more to save and resume: replay buffers, or objects with `state_dict` and
            `load_state_dict`.
        after_step: called with a `StepEvent` after each training step that succeeded.
        after_epoch: called with an `EpochEvent`, before that epoch's checkpoint is written.
        progress: show bars and each epoch's metrics on standard error; plain lines off a terminal.
        tensorboard: also write each epoch's row to `run_dir/tensorboard`. Needs that extra.

    Raises:
        SetupError: an argument is out of range, or names something that does not exist.
    """

    def __init__(
        self,
        trainer: Trainer,
        loaders: Mapping[str, Loader],
        recorder: ErrorRecorder,
        *,
        epochs: int,
        run_dir: str | os.PathLike[str] | None = None,
        train_loader: str | None = None,
        best: tuple[str, str] | None = None,
        maximize: bool | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
        start_epoch: int = 1,
        config: Mapping[str, Any] | None = None,
        prefetch: int = 2,
        max_failures: int = 0,
        state: Mapping[str, Registered] | None = None,
        after_step: Callbacks[StepEvent] = None,
        after_epoch: Callbacks[EpochEvent] = None,
        progress: bool = True,
        tensorboard: bool = False,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise SetupTypeError(f"trainer must be a Trainer, not a {type(trainer).__name__}.")
        if not isinstance(recorder, ErrorRecorder):
            raise SetupTypeError(
                f"recorder is a {type(recorder).__name__}. Pass ErrorRecorder([metric, ...])."
            )
        stepper, loaders = Stepper(trainer), _checked_loaders(loaders)
        trained = next(iter(loaders)) if train_loader is None else train_loader
        if trained not in loaders:
            raise unknown("loader", train_loader, loaders)
        columns, best_column = _columns(loaders, recorder), _best_column(best, loaders, recorder)
        maximize = _direction(maximize, best, recorder)
        if isinstance(trainer.scheduler, ReduceLROnPlateau):
            _check_plateau(trainer.scheduler, best, maximize)
        if flag("resume", resume) and run_dir is None:
            raise SetupError("resume=True needs the run_dir to resume from.")
        if checkpoint_every is not None:
            checkpoint_every = whole_number("checkpoint_every", checkpoint_every, least=1)
        start_epoch = whole_number("start_epoch", start_epoch, least=1)
        epochs = whole_number("epochs", epochs, least=start_epoch - 1)
        run_dir = None if run_dir is None else Path(run_dir)
        self._plan = RunPlan(
            stepper=stepper,
            loaders=loaders,
            train_loader=trained,
            recorder=recorder,
            columns=columns,
            best_column=best_column,
            maximize=maximize,
            start_epoch=start_epoch,
            epochs=epochs,
            prefetch=whole_number("prefetch", prefetch, least=0),
            max_failures=whole_number("max_failures", max_failures, least=0),
            run_dir=run_dir,
            resume=resume,
            checkpoint_every=checkpoint_every,
            state=RunState(stepper, state or {}, plain_config(config)),
            after_step=_checked_callbacks("after_step", after_step),
            after_epoch=_checked_callbacks("after_epoch", after_epoch),
            watch=Watch(
                ColumnGuide.of(loaders, recorder, best, maximize),
                train_loader=trained,
                epochs=epochs,
                run_dir=run_dir,
                resume=resume,
                progress=flag("progress", progress),
                tensorboard=flag("tensorboard", tensorboard),
            ),
        )
        if train_loader is None:
            _warn_of_untrained_loader(list(loaders))
        _warn_of_slow_cycle(stepper, epochs)
        self._running: EpochLoop | None = None
        self._stop_asked = False

    async def run(self) -> RunResult:
        """Run the epochs that remain.

        Cancelling waits for the step, blocking read or checkpoint in flight, and leaves no thread
        or task. `checkpoint_last.pth` then holds the last completed epoch.

        Raises:
            RunFolderError: `run_dir` holds another run's epochs or files, or has another writer.
            CheckpointError: the checkpoint to resume from is damaged, or of another model.
            SetupError: a loader is empty, or a step's outputs do not fit the metrics.
            NonFiniteError: a loss or gradient is not finite, and `max_failures` is used up.
            RankError: another rank failed, was cancelled, or cannot be reached.
            Exception: whatever a step (likewise), a loader or a callback raised.
        """
        if self._running is not None:
            raise RuntimeError("this runner is running already. Wait for that run to end.")
        self._running = loop = EpochLoop(self._plan, self.stop)
        try:
            if self._stop_asked:  # before this run began
                loop.stop()
            return await loop.run()
        finally:
            self._running = None
            self._stop_asked = False

    def stop(self) -> None:
        """End the run after the training step in flight. Any thread may call this.

        The shortened epoch is evaluated, recorded and saved like any other, unless it has
        not taken a step yet.
        """
        self._stop_asked = True
        if (loop := self._running) is not None:
            loop.stop()


def _checked_loaders(loaders: Mapping[str, Loader]) -> dict[str, Loader]:
    if not isinstance(loaders, Mapping) or not loaders:
        kind = SetupError if isinstance(loaders, Mapping) else SetupTypeError
        raise kind('loaders must name at least one loader, as in {"trainset": loader}.')
    for name, loader in loaders.items():
        # The name begins a cell of lc.csv, where a spreadsheet would run "=..." as a formula.
        if not isinstance(name, str) or not (name[:1].isalnum() or name[:1] == "_"):
            raise SetupError(f"a loader's name must start with a letter or digit, unlike {name!r}.")
        check_loader(name, loader)
    return dict(loaders)


def _columns(loaders: Iterable[str], recorder: ErrorRecorder) -> list[str]:
    columns = ["epoch", "lr"]
    for column in (f"{loader}_{metric}" for loader in loaders for metric in recorder.names):
        if column in columns:
            raise SetupError(f"lc.csv would have {column!r} twice. Rename a loader or a metric.")
        if not column.isprintable():
            raise SetupError(f"column {column!r} has a control character. Rename its source.")
        columns.append(column)
    return columns


def _best_column(
    best: tuple[str, str] | None, loaders: Mapping[str, Loader], recorder: ErrorRecorder
) -> str | None:
    if best is None:
        return None
    if not isinstance(best, tuple | list) or len(best) != 2:
        raise SetupTypeError(f"best must be a pair (loader, metric), not {best!r}.")
    loader, metric = best
    if loader not in loaders:
        raise unknown("loader", loader, loaders)
    if metric not in recorder.names:
        raise unknown("metric", metric, recorder.names)
    return f"{loader}_{metric}"


def _direction(
    maximize: bool | None, best: tuple[str, str] | None, recorder: ErrorRecorder
) -> bool:
    if maximize is not None:
        return flag("maximize", maximize)
    if best is not None:
        metric = recorder._metrics[best[1]]
        if metric._higher_is_better and metric.scale > 0:
            raise SetupError(
                f"best is minimised by default, which would keep the worst {metric.name!r}. "
                "Pass maximize=True, or maximize=False if you want the lowest."
            )
    return False


def _check_plateau(
    scheduler: ReduceLROnPlateau, best: tuple[str, str] | None, maximize: bool
) -> None:
    if best is None:
        raise SetupError("ReduceLROnPlateau needs a metric: pass best=(loader, metric).")
    wanted = "max" if maximize else "min"
    if getattr(scheduler, "mode", wanted) != wanted:
        raise SetupError(
            f"with maximize={maximize}, ReduceLROnPlateau needs mode={wanted!r}, "
            "or it would cut the rate while the metric improves."
        )


def _warn_of_untrained_loader(names: list[str]) -> None:
    likely = [name for name in names if name.lower().startswith("train")]
    if likely and "train" not in names[0].lower():
        warnings.warn(
            f"the run trains on its first loader, {names[0]!r}, and only evaluates {likely[0]!r}. "
            "Name the one to train on with train_loader=.",
            stacklevel=3,
        )


def _warn_of_slow_cycle(stepper: Stepper, epochs: int) -> None:
    cycle, by_epoch = stepper.trainer.scheduler, stepper.schedules_by_epoch
    if isinstance(cycle, OneCycleLR) and by_epoch and cycle.total_steps >= 2 * epochs:
        warnings.warn(
            f"OneCycleLR plans {cycle.total_steps} steps, but takes one an epoch, and the run ends "
            f'at epoch {epochs}. Give the Trainer scheduler_every="step".',
            stacklevel=3,
        )


def _checked_callbacks(name: str, given: Callbacks[Event]) -> list[Callable[[Event], object]]:
    if given is None:
        return []
    callbacks = list(given) if isinstance(given, Iterable) else [given]
    if not all(map(callable, callbacks)):
        raise SetupTypeError(f"{name} must be a function or a list of functions, not {given!r}.")
    return callbacks
