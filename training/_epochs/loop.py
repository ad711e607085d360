"""The epoch loop. It is plain blocking code, on a thread of its own."""

import contextlib
import inspect
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from aionet._internal import get_logger
from training._epochs.feeds import Feed, open_feed
from training._epochs.journal import Journal, open_journal
from training._errors import Abandoned, SetupError
from training._events import EpochEvent, Figures, RunResult, StepEvent
from training._metrics.base import Outputs
from training._ranks import Failure, Ranks, join_ranks
from training._state.run import Progress
from training._steps.trainer import Outcome, Steps
from training._watch import Observer
from training._worker import Worker

if TYPE_CHECKING:
    from training._epochs.runner import EpochRunner

Event = TypeVar("Event")

_NO_BATCH = object()

log = get_logger(__name__)


class Run:
    """One call of `EpochRunner.run`."""

    def __init__(self, runner: "EpochRunner") -> None:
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
            watching = runner._watch.open(self._progress.history, journal.changes)
            self._observer = stack.enter_context(watching)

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
