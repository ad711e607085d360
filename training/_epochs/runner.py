"""The public runner. It checks its arguments into a `RunPlan`, for the epoch loop to carry out."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch.optim.lr_scheduler import ReduceLROnPlateau

from training._epochs import doubts, loop
from training._epochs.active import ActiveRun
from training._epochs.feeds import Loader, check_loader
from training._epochs.plan import RunPlan
from training._epochs.scores import Scores, checked_scores
from training._errors import SetupError, SetupTypeError, flag, unknown, whole_number
from training._events import EpochEvent, Figures, RunResult, StepEvent
from training._folder.description import ColumnGuide, plain_config
from training._metrics.recorder import ErrorRecorder
from training._state.run import Registered, RunState
from training._trainer.stepper import Stepper
from training._trainer.trainer import Trainer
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
        trainer: the model, and how to take a step with it.
        loaders: by name, anything that can be iterated again each epoch, sync or async. If one or
            its sampler has `set_epoch`, that is called first. One that gives no batch is refused,
            unless its `may_be_empty` attribute is true; its cells are then empty.
        recorder: the metrics, which make the columns `<loader>_<metric>`.
        epochs: the last epoch's number. It may be raised on resume, which extends no schedule.
        run_dir: where `lc.csv`, `errors.jsonl`, `config.toml` and checkpoints go, if anywhere.
        train_loader: the loader to train on. The others are evaluated. The default is the first,
            with a warning if that passes over one whose name starts with "train", or if the only
            one has a name such as "test".
        best: the (loader, metric), or ("scores", name), that picks `checkpoint_best.pth`.
        maximize: whether a larger value of `best` is the better one. By default it is not, and
            an `Accuracy` or `AUC` is refused as `best`.
        patience: stop after this many epochs without a new `best`. A resume stays stopped, unless
            this is raised or removed.
        scores: by name, functions that take the model in eval mode after each epoch's loaders, and
            return a number, or an awaitable of one, for the column `scores_<name>`. A key
            `(loader, name)` makes that `<loader>_<name>`. Every rank calls them, and rank 0's
            value counts.
        checkpoint_every: keep `checkpoint_N.pth` for each epoch that is a multiple of this.
        checkpoint_every_steps: also write `checkpoint_last.pth` within epochs, this often.
        resume: go on from the last checkpoint in `run_dir`, if there is one. Its optimizer
            and scheduler settings win over the trainer's, with a warning where they differ.
        start_epoch: the first epoch's number, when not resuming.
        config: settings to keep in `config.toml` and in each checkpoint.
        prefetch: how many batches are prepared ahead of the step, never across epochs. Try 4 to 8
            for very short steps.
        max_failures: how many failed steps the whole run may skip, counted across resumes.
        state: by name, more to save and resume: replay buffers, generators of torch, NumPy or
            `random`, or objects with `state_dict` and `load_state_dict` whose state is tensors,
            NumPy arrays and plain data.
        after_step: a function, or a list of them, called with a `StepEvent` after each update.
        after_epoch: likewise with an `EpochEvent`, before that epoch's checkpoint is written.
        progress: show bars and each epoch's metrics on standard error; plain lines off a terminal.
        tensorboard: also write each epoch's row to `run_dir/tensorboard`. Needs that extra.

    Raises:
        SetupError: an argument is out of range or names something that does not exist, or a loader
            is a one-shot iterator.

    Example::

        import torch
        from training import EpochRunner, ErrorRecorder, Mean, Trainer

        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        trainer = Trainer(model, optimizer, lambda model, x: {"loss": model(x).square().mean()})
        loaders = {"train": list(torch.randn(8, 32, 4)), "valid": [torch.randn(32, 4)]}
        recorder = ErrorRecorder([Mean("Loss", "loss")])
        result = await EpochRunner(trainer, loaders, recorder, epochs=3, run_dir="runs/a").run()
        assert result.history[-1]["valid_Loss"] < result.history[0]["valid_Loss"]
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
        patience: int | None = None,
        scores: Scores | None = None,
        checkpoint_every: int | None = None,
        checkpoint_every_steps: int | None = None,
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
        scored = checked_scores(scores)
        pairs = [*((loader, metric) for loader in loaders for metric in recorder.names), *scored]
        columns, best_column = _columns(pairs), _best_column(best, loaders, pairs)
        maximize = _direction(maximize, best, recorder, is_score=best and tuple(best) in scored)
        if patience is not None and best is None:
            raise SetupError("patience needs a metric: pass best=(loader, metric).")
        if isinstance(trainer.scheduler, ReduceLROnPlateau):
            _check_plateau(trainer.scheduler, best, maximize)
        if flag("resume", resume) and run_dir is None:
            raise SetupError("resume=True needs the run_dir to resume from.")
        start_epoch = whole_number("start_epoch", start_epoch, least=1)
        epochs = whole_number("epochs", epochs, least=start_epoch - 1)
        run_dir = None if run_dir is None else Path(run_dir)
        self._plan = RunPlan(
            stepper=stepper,
            loaders=loaders,
            train_loader=trained,
            recorder=recorder,
            scores=scored,
            columns=columns,
            best_column=best_column,
            maximize=maximize,
            patience=_count_or_none("patience", patience),
            start_epoch=start_epoch,
            epochs=epochs,
            prefetch=whole_number("prefetch", prefetch, least=0),
            max_failures=whole_number("max_failures", max_failures, least=0),
            run_dir=run_dir,
            resume=resume,
            checkpoint_every=_count_or_none("checkpoint_every", checkpoint_every),
            checkpoint_every_steps=_count_or_none("checkpoint_every_steps", checkpoint_every_steps),
            state=RunState(stepper, state or {}, loaders, plain_config(config)),
            after_step=_checked_callbacks("after_step", after_step),
            after_epoch=_checked_callbacks("after_epoch", after_epoch),
            watch=Watch(
                ColumnGuide.of(loaders, recorder, scored, best, maximize),
                train_loader=trained,
                epochs=epochs,
                run_dir=run_dir,
                resume=resume,
                progress=flag("progress", progress),
                tensorboard=flag("tensorboard", tensorboard),
            ),
        )
        self._is_trained_by_default = train_loader is None
        if train_loader is None:
            doubts.warn_of_untrained_loader(list(loaders))
        doubts.warn_of_slow_cycle(stepper, epochs)
        self._running: ActiveRun | None = None
        self._stop_asked = self._suspend_asked = False
        self._last_epoch = start_epoch

    async def run(self) -> RunResult:
        """Run the epochs that remain.

        Cancelling waits for the step, blocking read or checkpoint in flight, and leaves no thread
        or task. It writes no checkpoint, which `suspend` does.

        Raises:
            RunFolderError: `run_dir` holds another run's epochs or files, or has another writer.
            CheckpointError: the checkpoint to resume from is damaged, or of another model.
            SetupError: a loader is empty, or a step's outputs do not fit the metrics.
            NonFiniteError: a loss or gradient is not finite, and `max_failures` is used up.
            RankError: another rank failed, was cancelled, or cannot be reached.
            RuntimeError: this runner is running already.
            Exception: whatever a loader or a callback raised, or a step beyond `max_failures`.
        """
        if self._is_trained_by_default:
            doubts.warn_of_training_on_test(list(self._plan.loaders))
        doubts.warn_of_padded_shards(self._plan.loaders)
        with self._one_run(trains=True) as run:
            if self._stop_asked:  # before this run began
                run.stop()
            if self._suspend_asked:
                run.suspend()
            try:
                result = await run.call(functools.partial(loop.train, run))
            finally:
                self._stop_asked = self._suspend_asked = False
        self._last_epoch = max(result.epoch, self._plan.start_epoch)
        if result.suspended and not run.has_folder:
            warnings.warn("the suspended run has no run_dir, so nothing is saved.", stacklevel=2)
        return result

    async def evaluate(self) -> dict[str, Figures]:
        """Return the figures of every loader and score, by loader and then by name.

        It uses the model as it is, loads no checkpoint, and trains and writes nothing. It raises
        and cancels as `run` does. `stop` and `suspend` are kept for the next `run`.
        """
        doubts.warn_of_padded_shards(self._plan.loaders)
        with self._one_run(trains=False) as run:
            return await run.call(lambda stack: loop.evaluate(run, stack, self._last_epoch))

    def stop(self) -> None:
        """End the run after the training step in flight. Any thread may call this.

        The shortened epoch is evaluated, recorded and saved like any other, unless it has
        not taken a step yet.
        """
        self._stop_asked = True
        if (run := self._running) is not None and run.trains:
            run.stop()

    def suspend(self) -> None:
        """End the run after the update in flight, so that a resume goes on with the next batch.

        It writes `checkpoint_last.pth`, and `run` returns with `suspended` set. This also ends a
        wait for a batch, or a pass that evaluates, but not a score that has begun. Any thread or
        signal handler may call it.
        """
        self._suspend_asked = True
        if (run := self._running) is not None and run.trains:
            run.suspend()

    @contextlib.contextmanager
    def _one_run(self, *, trains: bool) -> Iterator[ActiveRun]:
        if self._running is not None:
            raise RuntimeError("this runner is running already. Wait for that run to end.")
        self._running = ActiveRun(self._plan, self.stop, trains=trains)
        try:
            yield self._running
        finally:
            self._running = None


def _count_or_none(name: str, value: int | None) -> int | None:
    return None if value is None else whole_number(name, value, least=1)


def _check_loader_name(name: object) -> None:
    # The name begins a cell of lc.csv, where a spreadsheet would run "=..." as a formula.
    if not isinstance(name, str) or not (name[:1].isalnum() or name[:1] == "_"):
        raise SetupError(f"a loader's name must start with a letter or digit, unlike {name!r}.")


def _checked_loaders(loaders: Mapping[str, Loader]) -> dict[str, Loader]:
    if not isinstance(loaders, Mapping) or not loaders:
        kind = SetupError if isinstance(loaders, Mapping) else SetupTypeError
        raise kind('loaders must name at least one loader, as in {"trainset": loader}.')
    for name, loader in loaders.items():
        _check_loader_name(name)
        check_loader(name, loader)
    return dict(loaders)


def _columns(pairs: list[tuple[str, str]]) -> list[str]:
    columns = ["epoch", "lr"]
    for loader, metric in pairs:
        _check_loader_name(loader)
        column = f"{loader}_{metric}"
        if column in columns:
            raise SetupError(f"lc.csv would have {column!r} twice. Rename a loader or a metric.")
        if not column.isprintable():
            raise SetupError(f"column {column!r} has a control character. Rename its source.")
        columns.append(column)
    return columns


def _best_column(
    best: tuple[str, str] | None, loaders: Iterable[str], pairs: list[tuple[str, str]]
) -> str | None:
    if best is None:
        return None
    if not isinstance(best, tuple | list) or len(best) != 2:
        raise SetupTypeError(f"best must be a pair (loader, metric), not {best!r}.")
    loader, metric = best
    if loader not in (known := list(dict.fromkeys([*loaders, *(group for group, _ in pairs)]))):
        raise unknown("loader", loader, known)
    if (loader, metric) not in pairs:
        raise unknown("metric", metric, (name for group, name in pairs if group == loader))
    return f"{loader}_{metric}"


def _direction(
    maximize: bool | None, best: tuple[str, str] | None, recorder: ErrorRecorder, is_score: object
) -> bool:
    if maximize is not None:
        return flag("maximize", maximize)
    if best is not None and not is_score:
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


def _checked_callbacks(name: str, given: Callbacks[Event]) -> list[Callable[[Event], object]]:
    if given is None:
        return []
    callbacks = list(given) if isinstance(given, Iterable) else [given]
    if not all(map(callable, callbacks)):
        raise SetupTypeError(f"{name} must be a function or a list of functions, not {given!r}.")
    return callbacks
