"""The epoch loop. It is plain blocking code, on a thread of its own."""

import contextlib
import inspect
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from aionet._internal import get_logger
from training._epochs.feeds import Loader, LoaderFeed, open_feed
from training._epochs.saving import RunSaver, open_saver
from training._epochs.supplies import RunFacts, RunSupplies, Supply
from training._epochs.thread import RunThread
from training._errors import Abandoned, SetupError
from training._events import EpochEvent, Figures, RunResult, StepEvent
from training._metrics.base import Outputs
from training._metrics.recorder import ErrorRecorder
from training._ranks import Failure, Ranks, join_ranks
from training._state.run import RunProgress, RunState
from training._trainer.trainer import StepOutcome, Stepper, Steps
from training._watch import Observer, Watch

Event = TypeVar("Event")

_NO_BATCH = object()

log = get_logger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunPlan:
    """What to run: the arguments of `EpochRunner`, which explains them, once they are checked."""

    stepper: Stepper
    loaders: dict[str, Loader]
    train_loader: str
    recorder: ErrorRecorder
    columns: list[str]
    best_column: str | None
    maximize: bool
    start_epoch: int
    epochs: int
    prefetch: int
    max_failures: int
    run_dir: Path | None
    resume: bool
    checkpoint_every: int | None
    state: RunState
    after_step: list[Callable[[StepEvent], object]]
    after_epoch: list[Callable[[EpochEvent], object]]
    watch: Watch

    def common_to_ranks(self) -> dict[str, Any]:
        """Return what has to be the same on all ranks."""
        return {
            "loaders": list(self.loaders),
            "metrics": self.recorder.names,
            "train_loader": self.train_loader,
            "best": (self.best_column, self.maximize),
            "epochs": (self.start_epoch, self.epochs),
            "max_failures": self.max_failures,
            "state": self.state.names,
        }


class EpochLoop:
    """Carries a plan out, once, and holds all that changes meanwhile.

    Callbacks are handed `stop_run` as their event's `stop`.
    """

    _supplies: RunSupplies

    def __init__(self, plan: RunPlan, stop_run: Callable[[], None]) -> None:
        self._plan = plan
        self._stop_run = stop_run
        self._thread = RunThread()
        self._ranks = Ranks()
        self._stop_asked = False
        self._cancelled = False
        self._saver = RunSaver()
        self._observer = Observer()
        self._progress = RunProgress(
            plan.columns, plan.best_column, plan.maximize, epoch=plan.start_epoch - 1
        )
        self._feeds: dict[str, LoaderFeed] = {}
        # Where the run is, for errors.jsonl.
        self._epoch = 0
        self._loader: str | None = None
        self._batch: int | None = None

    async def run(self) -> RunResult:
        """Run the epochs that remain. It raises and cancels as `EpochRunner.run` says."""
        return await self._thread.run(self._main, on_cancel=self._cancel)

    def stop(self) -> None:
        """From any thread: end the training pass, here and on the other ranks."""
        self._stop_asked = True
        self._ranks.announce_stop()
        if (feed := self._feeds.get(self._plan.train_loader)) is not None:
            feed.interrupt()

    def abandon(self) -> None:
        """From any thread: unwind as if cancelled, because another rank is ending the run."""
        self._thread.loop.call_soon_threadsafe(self._unwind)

    def _cancel(self) -> None:
        self._cancelled = True
        self._ranks.announce_cancel()
        self._unwind()

    def _unwind(self) -> None:
        self._thread.abandon()
        for feed in list(self._feeds.values()):
            feed.interrupt()

    def _main(self) -> RunResult:
        plan = self._plan
        torch.init_num_threads()  # A new thread does not start with the user's set_num_threads.
        if (gpu := plan.stepper.gpu) is not None:
            torch.cuda.set_device(gpu)  # Nor with the user's device.
        with join_ranks(self, cuda=gpu is not None) as self._ranks, contextlib.ExitStack() as stack:
            try:
                self._begin(stack)
                while not (stopped := self._stopping()) and self._progress.epoch < plan.epochs:
                    self._epoch = self._progress.epoch + 1
                    self._run_epoch()
            except BaseException as error:
                if (cause := self._fail(error)) is not None:
                    raise cause from None
                raise
        return self._progress.result(stopped=stopped)

    def _stopping(self) -> bool:
        return self._ranks.any(self._stop_asked)

    def _begin(self, stack: contextlib.ExitStack) -> None:
        plan, ranks = self._plan, self._ranks
        if self._cancelled:
            ranks.announce_cancel()  # It came before the ranks had met.
        loaders = list(plan.loaders.values())
        run = RunFacts(
            thread=self._thread, loaders=loaders, ranks=ranks.size, prefetch=plan.prefetch
        )
        self._supplies = supplies = RunSupplies(plan.loaders, run, ranks)
        if ranks.size > 1:
            plan.stepper.check_for_many_ranks()
            ranks.start_alike(
                plan.stepper.module, plan.common_to_ranks() | supplies.common_to_ranks()
            )
        supplies.check(has_folder=plan.run_dir is not None)
        saving = open_saver(
            plan.run_dir, plan.state, ranks, resume=plan.resume, every=plan.checkpoint_every
        )
        saver = stack.enter_context(saving)
        self._progress = saver.begin(self._progress)
        self._saver = saver  # Only now, so that a refusal changes no file.
        stack.callback(supplies.close)
        supplies.begin(saver.unacknowledged)
        if ranks.rank == 0:
            watching = plan.watch.open(self._progress.history, saver.changes)
            self._observer = stack.enter_context(watching)

    def _run_epoch(self) -> None:
        plan, progress, stepper = self._plan, self._progress, self._plan.stepper
        started, steps_before, rate = time.monotonic(), progress.steps, stepper.learning_rate
        metrics: dict[str, Figures] = {}
        for name in plan.loaders:
            metrics[name] = self._run_loader(name)
            if progress.steps == steps_before and self._stopping():
                return
        self._loader = self._batch = None

        figures = (value for loader in metrics.values() for value in loader.values())
        row = dict(zip(progress.columns, [self._epoch, rate, *figures], strict=True))
        watched = progress.add(row)
        if progress.steps > steps_before:
            stepper.end_epoch(watched)
        is_best, seconds = progress.best_epoch == self._epoch, time.monotonic() - started
        event = EpochEvent(
            self._epoch, progress.steps, dict(row), metrics, is_best, seconds, self._stop_run
        )
        event.rank = self._ranks.rank
        self._notify(plan.after_epoch, event)
        self._saver.add_epoch(progress, self._supplies.before_checkpoint())
        self._supplies.after_checkpoint()
        self._observer.epoch_ended(event)
        log.info("epoch completed", row=row, is_best=is_best, seconds=round(seconds, 3))

    def _run_loader(self, name: str) -> Figures:
        plan, progress, ranks = self._plan, self._progress, self._ranks
        train = name == plan.train_loader
        measurements, supply = plan.recorder._measurements(), self._supplies[name]
        with plan.stepper.steps(ranks, train=train) as steps, self._open_feed(name) as feed:
            self._observer.pass_began(self._epoch, name, plan.loaders[name])
            for batch, outputs in self._good_steps(feed, supply, steps, train=train):
                if outputs is not None:
                    measurements.update(batch, outputs)
                    feed.give_back(batch, outputs)
                if train:
                    progress.steps += 1
                    event = StepEvent(
                        self._epoch,
                        progress.steps,
                        batch,
                        outputs or {},
                        self._stop_run,
                        ranks.rank,
                    )
                    self._notify(plan.after_step, event)
        supply.end_pass()
        own = measurements.pack()
        # Schedulers and `best` act on the figures, so all ranks go by the same ones.
        return ranks.share(measurements.figures([own, *ranks.collect(own)]))

    def _good_steps(
        self, feed: LoaderFeed, supply: Supply, steps: Steps, *, train: bool
    ) -> Iterator[tuple[Any, Outputs | None]]:
        """Step with the other ranks until all have run out, and give each batch and its outputs.

        Both are `None` for a step that only other ranks had a batch for.
        """
        batches = self._batches(feed, stoppable=train)
        for self._batch in itertools.count(1):
            batch = next(batches, _NO_BATCH)
            active = batch is not _NO_BATCH
            if active:
                supply.before_step()
            batch = steps.place(batch) if active else None
            outcome: StepOutcome | None = steps.attempt(batch) if active else None
            error = outcome if isinstance(outcome, Exception) else None
            try:
                vote = self._ranks.vote(
                    active=active,
                    cut=train and not active and self._stop_asked,
                    failure=None if error is None else self._failure(error),
                )
            except BaseException:
                steps.undo()
                raise
            if not vote.active:
                steps.undo()
                break
            if vote.failures:
                steps.undo()
                self._skip_or_raise(error, vote.failures)
            if not isinstance(outcome, Exception) and not (train and vote.failures):
                steps.keep(vote)
                if active:
                    supply.batch_ended()
                yield batch, outcome
            elif active:
                supply.batch_ended()
            if active:
                self._observer.batch_done()
        if self._batch == 1 and not (train and self._stopping()):
            self._check_may_be_empty(feed)

    def _batches(self, feed: LoaderFeed, *, stoppable: bool) -> Iterator[Any]:
        """Give this rank's batches, until they end or the run is stopped or cancelled."""

        def stopped() -> bool:
            self._thread.check()
            return stoppable and self._stop_asked

        if stopped():
            return
        for batch in feed:
            if stopped():
                return
            yield batch
            if stopped():
                return
        self._thread.check()

    def _check_may_be_empty(self, feed: LoaderFeed) -> None:
        if not self._ranks.any(feed.may_be_empty):
            where = " on any rank" if self._ranks.size > 1 else ""
            raise SetupError(
                f"loader {self._loader!r} gave no batch{where} in epoch {self._epoch}. Check its "
                "data, or set its may_be_empty attribute if that is expected."
            )

    @contextlib.contextmanager
    def _open_feed(self, name: str) -> Iterator[LoaderFeed]:
        self._thread.check()
        self._loader, self._batch = name, None
        loader, prefetch = self._supplies[name].loader, self._plan.prefetch
        feed = open_feed(loader, epoch=self._epoch, prefetch=prefetch, thread=self._thread)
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
                self._thread.start(pending).result()

    def _skip_or_raise(self, own: Exception | None, failures: Sequence[Failure]) -> None:
        budget = self._plan.max_failures
        if self._progress.failures >= budget:
            if own is None:
                raise Abandoned  # The rank that failed gives the cause.
            if budget:
                own.add_note(f"The run has already skipped max_failures={budget} steps.")
            raise own
        self._progress.failures += 1
        self._saver.add_failures(failures, skipped=True)
        self._observer.step_skipped(own or failures[0].as_error())
        if own is not None:
            log.warning("step skipped", **self._place(), error=own)

    def _fail(self, error: BaseException) -> BaseException | None:
        """End all ranks, and record why. Return what to raise instead, if another is the cause."""
        own = None if isinstance(error, Abandoned) else self._failure(error)
        failures, cause = self._ranks.fail(own)
        try:
            self._saver.add_failures(failures, skipped=False)
        except OSError as trouble:
            (cause or error).add_note(f"This could not be written to errors.jsonl: {trouble}")
        return cause

    def _failure(self, error: BaseException) -> Failure:
        return Failure.of(error, rank=self._ranks.rank, **self._place())

    def _place(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "loader": self._loader, "step": self._batch}
