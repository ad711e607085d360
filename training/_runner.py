"""The epoch loop. It is plain blocking code, on a thread of its own."""

import contextlib
import inspect
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from aionet._log import get_logger
from rbcore._buffer import Buffer
from training._config import plain_config
from training._errors import SetupError, unknown, whole_number
from training._events import EpochEvent, Figures, RunResult, StepEvent
from training._feeds import Feed, Loader, check_loader, open_feed
from training._journal import Journal, open_journal
from training._metrics import Outputs
from training._ranks import Failure, Ranks, join_ranks
from training._recorder import ErrorRecorder
from training._state import Progress, RunState, Stateful
from training._trainer import Outcome, Steps, Trainer
from training._watch import Layout, Observer, Watch
from training._worker import Abandoned, Worker

Event = TypeVar("Event")
Callbacks = Callable[[Event], object] | Iterable[Callable[[Event], object]] | None

_NO_BATCH = object()

log = get_logger(__name__)


class EpochRunner:
    """Runs every loader once an epoch, in the order given, and trains on one of them.

    Steps, plain callbacks and checkpoints run on a thread of the run's own, so the event loop
    stays free. Async loaders and callbacks run on the loop. The thread waits for a callback that
    is async or returns an awaitable, so the model holds still meanwhile.

    Under torchrun, or in a process group, every rank must run, each on its own shards. The ranks
    step, skip, stop and fail together, and rank 0 alone uses `run_dir`.

    Args:
        loaders: by name, anything that can be iterated again each epoch, sync or async.
        epochs: the last epoch's number. It may be raised on resume.
        run_dir: where `lc.csv`, `errors.jsonl`, `config.toml` and checkpoints go, if anywhere.
        train_loader: the loader to train on; by default the first. The others are evaluated.
        best: the (loader, metric) whose improvement writes `checkpoint_best.pth`.
        maximize: whether a larger value of `best` is the better one.
        checkpoint_every: keep `checkpoint_N.pth` for each epoch that is a multiple of this.
        resume: go on from the last completed epoch in `run_dir`, if there is one.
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
        maximize: bool = False,
        checkpoint_every: int | None = None,
        resume: bool = False,
        start_epoch: int = 1,
        config: Mapping[str, Any] | None = None,
        prefetch: int = 2,
        max_failures: int = 0,
        state: Mapping[str, Stateful | Buffer] | None = None,
        after_step: Callbacks[StepEvent] = None,
        after_epoch: Callbacks[EpochEvent] = None,
        progress: bool = True,
        tensorboard: bool = False,
    ) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._loaders = _checked_loaders(loaders)
        self._train_loader = next(iter(loaders)) if train_loader is None else train_loader
        if self._train_loader not in loaders:
            raise unknown("loader", train_loader, loaders)
        self._columns = _columns(loaders, recorder)
        self._best_column = _best_column(best, loaders, recorder)
        if best is None and trainer._follows_metric:
            raise SetupError("ReduceLROnPlateau needs a metric: pass best=(loader, metric).")
        if resume and run_dir is None:
            raise SetupError("resume=True needs the run_dir to resume from.")
        if checkpoint_every is not None:
            checkpoint_every = whole_number("checkpoint_every", checkpoint_every, least=1)
        self._maximize = bool(maximize)
        self._start_epoch = whole_number("start_epoch", start_epoch, least=1)
        self._epochs = whole_number("epochs", epochs, least=self._start_epoch - 1)
        self._prefetch = whole_number("prefetch", prefetch, least=0)
        self._max_failures = whole_number("max_failures", max_failures, least=0)
        self._run_dir = None if run_dir is None else Path(run_dir)
        self._resume = resume
        self._checkpoint_every = checkpoint_every
        self._state = RunState(trainer, state or {}, plain_config(config))
        self._after_step = _checked_callbacks("after_step", after_step)
        self._after_epoch = _checked_callbacks("after_epoch", after_epoch)
        self._watch = Watch(
            Layout.of(loaders, recorder, best, maximize),
            epochs=self._epochs,
            run_dir=self._run_dir,
            progress=progress,
            tensorboard=tensorboard,
        )
        self._run: _Run | None = None
        self._stopping = False

    async def run(self) -> RunResult:
        """Run the epochs that remain.

        Cancelling waits for the step, blocking read or checkpoint in flight, and leaves no thread
        or task. `checkpoint_last.pth` then holds the last completed epoch.

        Raises:
            RunFolderError: `run_dir` holds another run, or has another writer.
            CheckpointError: the checkpoint to resume from is damaged, or of another model.
            SetupError: a loader is empty, or a step's outputs do not fit the metrics.
            NonFiniteError: a loss or gradient is not finite, and `max_failures` is used up.
            RankError: another rank failed, was cancelled, or cannot be reached.
            Exception: whatever a step (likewise), a loader or a callback raised.
        """
        if self._run is not None:
            raise RuntimeError("this runner is running already. Wait for that run to end.")
        self._run = run = _Run(self)
        try:
            return await run.worker.run(run.main)
        finally:
            self._run = None
            self._stopping = False

    def stop(self) -> None:
        """End the run after the training step in flight. Any thread may call this.

        The shortened epoch is evaluated, recorded and saved like any other, unless it has
        not taken a step yet.
        """
        self._stopping = True
        if (run := self._run) is not None:
            run.stop()

    def _shared_settings(self) -> dict[str, Any]:
        """What has to be the same on all ranks."""
        return {
            "loaders": list(self._loaders),
            "metrics": self._recorder.names,
            "train_loader": self._train_loader,
            "best": (self._best_column, self._maximize),
            "epochs": (self._start_epoch, self._epochs),
            "max_failures": self._max_failures,
            "state": self._state.names,
        }


class _Run:
    """One call of `EpochRunner.run`."""

    def __init__(self, runner: EpochRunner) -> None:
        self.worker = Worker(on_cancel=self._on_cancel)
        self._runner = runner
        self._ranks = Ranks()
        self._cancelled = False
        self._abandoning = False
        self._journal = Journal()
        self._observer = Observer()
        self._progress = Progress(
            runner._columns, runner._best_column, runner._maximize, epoch=runner._start_epoch - 1
        )
        self._feeds: dict[str, Feed] = {}
        # Where the run is, for errors.jsonl.
        self._epoch = 0
        self._loader: str | None = None
        self._batch: int | None = None

    def main(self) -> RunResult:
        runner = self._runner
        torch.init_num_threads()  # A new thread does not start with the user's set_num_threads.
        if (gpu := runner._trainer._gpu) is not None:
            torch.cuda.set_device(gpu)  # Nor with the user's device.
        with join_ranks(self, cuda=gpu is not None) as self._ranks, contextlib.ExitStack() as stack:
            try:
                self._begin(stack)
                while not (stopped := self._stopping()) and self._progress.epoch < runner._epochs:
                    self._epoch = self._progress.epoch + 1
                    self._run_epoch()
            except BaseException as error:
                if (cause := self._fail(error)) is not None:
                    raise cause from None
                raise
        return self._progress.result(stopped=stopped)

    def stop(self) -> None:
        """From any thread: end the training pass, here and on the other ranks."""
        self._runner._stopping = True
        self._ranks.announce_stop()
        if (feed := self._feeds.get(self._runner._train_loader)) is not None:
            feed.interrupt()

    def abandon(self) -> None:
        """From any thread: unwind as if cancelled, because another rank is ending the run."""

        def cancel() -> None:
            self._abandoning = True
            self.worker._cancel()
            self._abandoning = False

        self.worker.loop.call_soon_threadsafe(cancel)

    def _on_cancel(self) -> None:
        if not self._abandoning:
            self._cancelled = True
            self._ranks.announce_cancel()
        for feed in list(self._feeds.values()):
            feed.interrupt()

    def _stopping(self) -> bool:
        return self._ranks.any(self._runner._stopping)

    def _begin(self, stack: contextlib.ExitStack) -> None:
        runner, ranks = self._runner, self._ranks
        if self._cancelled:
            ranks.announce_cancel()  # It came before the ranks had met.
        if ranks.size > 1:
            runner._trainer._check_for_many_ranks()
            ranks.start_alike(runner._trainer._module, runner._shared_settings())
        journal = stack.enter_context(
            open_journal(
                runner._run_dir,
                runner._state,
                ranks,
                resume=runner._resume,
                every=runner._checkpoint_every,
            )
        )
        self._progress = journal.begin(self._progress)
        self._journal = journal  # Only now, so that a refusal changes no file.
        if ranks.rank == 0:
            self._observer = stack.enter_context(runner._watch.open(self._progress.history))

    def _run_epoch(self) -> None:
        runner, progress, trainer = self._runner, self._progress, self._runner._trainer
        started, steps_before, rate = time.monotonic(), progress.steps, trainer._learning_rate
        metrics: dict[str, Figures] = {}
        for name in runner._loaders:
            metrics[name] = self._run_loader(name)
            if progress.steps == steps_before and self._stopping():
                return
        self._loader = self._batch = None

        figures = (value for loader in metrics.values() for value in loader.values())
        row = dict(zip(progress.columns, [self._epoch, rate, *figures], strict=True))
        watched = progress.add(row)
        if progress.steps > steps_before:
            trainer._end_epoch(watched)
        is_best, seconds = progress.best_epoch == self._epoch, time.monotonic() - started
        event = EpochEvent(
            self._epoch, progress.steps, dict(row), metrics, is_best, seconds, runner.stop
        )
        event.rank = self._ranks.rank
        self._notify(runner._after_epoch, event)
        self._journal.add_epoch(progress)
        self._observer.epoch_ended(event)
        log.info("epoch completed", row=row, is_best=is_best, seconds=round(seconds, 3))

    def _run_loader(self, name: str) -> Figures:
        runner, progress, ranks = self._runner, self._progress, self._ranks
        train = name == runner._train_loader
        tally = runner._recorder._tally()
        with runner._trainer._steps(ranks, train=train) as steps, self._open_feed(name) as feed:
            self._observer.pass_began(self._epoch, name, runner._loaders[name])
            for batch, outputs in self._good_steps(feed, steps, train=train):
                if outputs is not None:
                    tally.update(batch, outputs)
                    feed.give_back(batch, outputs)
                if train:
                    progress.steps += 1
                    event = StepEvent(
                        self._epoch, progress.steps, batch, outputs or {}, runner.stop, ranks.rank
                    )
                    self._notify(runner._after_step, event)
        own = tally.pack()
        # Schedulers and `best` act on the figures, so all ranks go by the same ones.
        return ranks.share(tally.figures([own, *ranks.collect(own)]))

    def _good_steps(
        self, feed: Feed, steps: Steps, *, train: bool
    ) -> Iterator[tuple[Any, Outputs | None]]:
        """Step with the other ranks until all have run out, and give each batch and its outputs.

        Both are `None` for a step that only other ranks had a batch for.
        """
        batches = self._batches(feed, stoppable=train)
        for self._batch in itertools.count(1):
            batch = next(batches, _NO_BATCH)
            active = batch is not _NO_BATCH
            batch = steps.place(batch) if active else None
            outcome: Outcome | None = steps.attempt(batch) if active else None
            error = outcome if isinstance(outcome, Exception) else None
            try:
                turn = self._ranks.vote(
                    active=active,
                    cut=train and not active and self._runner._stopping,
                    failure=None if error is None else self._failure(error),
                )
            except BaseException:
                steps.undo()
                raise
            if not turn.active:
                steps.undo()
                break
            if turn.failures:
                steps.undo()
                self._skip_or_raise(error, turn.failures)
            if not isinstance(outcome, Exception) and not (train and turn.failures):
                steps.keep(turn)
                yield batch, outcome
            if active:
                self._observer.batch_done()
        if self._batch == 1 and not (train and self._stopping()):
            self._check_may_be_empty(feed)

    def _batches(self, feed: Feed, *, stoppable: bool) -> Iterator[Any]:
        """Give this rank's batches, until they end or the run is stopped or cancelled."""

        def stopped() -> bool:
            self.worker.check()
            return stoppable and self._runner._stopping

        if stopped():
            return
        for batch in feed:
            if stopped():
                return
            yield batch
            if stopped():
                return
        self.worker.check()

    def _check_may_be_empty(self, feed: Feed) -> None:
        if not self._ranks.any(feed.may_be_empty):
            where = " on any rank" if self._ranks.size > 1 else ""
            raise SetupError(
                f"loader {self._loader!r} gave no batch{where} in epoch {self._epoch}. Check its "
                "data, or set its may_be_empty attribute if that is expected."
            )

    @contextlib.contextmanager
    def _open_feed(self, name: str) -> Iterator[Feed]:
        self.worker.check()
        self._loader, self._batch = name, None
        loader, prefetch = self._runner._loaders[name], self._runner._prefetch
        feed = open_feed(loader, epoch=self._epoch, prefetch=prefetch, worker=self.worker)
        self._feeds[name] = feed
        try:
            yield feed
        except BaseException as error:
            feed.abort(error)
            raise
        else:
            feed.close()
        finally:
            del self._feeds[name]

    def _notify(self, callbacks: list[Callable[[Event], object]], event: Event) -> None:
        for callback in callbacks:
            pending = callback(event)
            if pending is not None and inspect.isawaitable(pending):
                self.worker.start(pending).result()

    def _skip_or_raise(self, own: Exception | None, failures: Sequence[Failure]) -> None:
        budget = self._runner._max_failures
        if self._progress.failures >= budget:
            if own is None:
                raise Abandoned  # The rank that failed gives the cause.
            if budget:
                own.add_note(f"The run has already skipped max_failures={budget} steps.")
            raise own
        self._progress.failures += 1
        self._journal.add_failures(failures, skipped=True)
        self._observer.step_skipped(own or failures[0].as_error())
        if own is not None:
            log.warning("step skipped", **self._place(), error=own)

    def _fail(self, error: BaseException) -> BaseException | None:
        """End all ranks, and record why. Return what to raise instead, if another is the cause."""
        own = None if isinstance(error, Abandoned) else self._failure(error)
        failures, cause = self._ranks.fail(own)
        try:
            self._journal.add_failures(failures, skipped=False)
        except OSError as trouble:
            (cause or error).add_note(f"This could not be written to errors.jsonl: {trouble}")
        return cause

    def _failure(self, error: BaseException) -> Failure:
        return Failure.of(error, rank=self._ranks.rank, **self._place())

    def _place(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "loader": self._loader, "step": self._batch}


def _checked_loaders(loaders: Mapping[str, Loader]) -> dict[str, Loader]:
    if not isinstance(loaders, Mapping) or not loaders:
        raise SetupError('loaders must name at least one loader, as in {"trainset": loader}.')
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
        raise SetupError(f"best must be a pair (loader, metric), not {best!r}.")
    loader, metric = best
    if loader not in loaders:
        raise unknown("loader", loader, loaders)
    if metric not in recorder.names:
        raise unknown("metric", metric, recorder.names)
    return f"{loader}_{metric}"


def _checked_callbacks(name: str, given: Callbacks[Event]) -> list[Callable[[Event], object]]:
    if given is None:
        return []
    callbacks = list(given) if isinstance(given, Iterable) else [given]
    if not all(map(callable, callbacks)):
        raise SetupError(f"{name} must be a function or a list of functions, not {given!r}.")
    return callbacks
