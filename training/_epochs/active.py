"""A run in progress: what its parts share, how other threads end it, and how it fails."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aionet._internal import get_logger
from training._epochs.feeds import LoaderFeed
from training._epochs.plan import RunPlan
from training._epochs.saving import RunSaver
from training._epochs.supplies import RunFacts, RunSupplies
from training._epochs.thread import RunThread
from training._errors import Abandoned
from training._folder.times import EpochTimes
from training._ranks import Failure, Ranks, join_ranks
from training._state.progress import RunProgress
from training._trainer.devices import enter_thread
from training._trainer.sharding import is_sharded
from training._watch import Observer

T = TypeVar("T")

log = get_logger(__name__)


class ActiveRun:
    """Callbacks are handed `stop_run` as their event's `stop`."""

    supplies: RunSupplies

    def __init__(self, plan: RunPlan, stop_run: Callable[[], None], *, trains: bool) -> None:
        self.plan = plan
        self.stop_run = stop_run
        self.trains = trains
        self.thread = RunThread()
        self.ranks = Ranks()
        self.has_folder = False
        self.saver = RunSaver()
        self.observer = Observer()
        self.times = EpochTimes.zero(0)
        self.progress = RunProgress(
            plan.columns, plan.best_column, plan.maximize, epoch=plan.start_epoch - 1
        )
        self.is_stopping = self.is_suspending = self._is_cancelled = False
        self.has_doubted_rows = False
        self.feed: LoaderFeed | None = None
        # Where the run is, for errors.jsonl.
        self.epoch = 0
        self.loader: str | None = None
        self.batch: int | None = None

    async def call(self, work: Callable[[contextlib.ExitStack], T]) -> T:
        """Do `work` on the run's thread. It raises and cancels as `EpochRunner.run` says."""
        return await self.thread.run(lambda: self._main(work), on_cancel=self._cancel)

    def stop(self) -> None:
        """From any thread: end the training pass, here and on the other ranks."""
        self.is_stopping = True
        self._announce()

    def suspend(self) -> None:
        """From any thread: end any pass, here and on the other ranks."""
        self.is_suspending = True
        self._announce()

    def abandon(self) -> None:
        """From any thread: unwind as if cancelled, because another rank is ending the run."""
        self.thread.loop.call_soon_threadsafe(self._unwind)

    def resolve(self, result: object) -> object:
        """Return what a function of the user's has given, after awaiting that if need be."""
        if result is not None and inspect.isawaitable(result):
            return self.thread.start(result).result()
        return result

    def doubt_rows(self, cause: str) -> None:
        self.has_doubted_rows = True
        warnings.warn(
            f"in loader {self.loader!r}, {cause}, so the weight of each batch is a guess. "
            'Return the number of rows that the loss is a mean over as the output "rows".',
            stacklevel=1,
        )

    def skip_or_raise(self, own: Exception | None, failures: Sequence[Failure]) -> None:
        budget = self.plan.max_failures
        if self.progress.failures >= budget:
            if own is None:
                raise Abandoned  # The rank that failed gives the cause.
            if budget:
                own.add_note(f"The run has already skipped max_failures={budget} steps.")
            raise own
        self.progress.failures += 1
        self.saver.add_failures(failures, skipped=True)
        self.observer.step_skipped(own or failures[0].as_error())
        if own is not None:
            log.warning("step skipped", **self._place(), error=own)

    def failure(self, error: BaseException | None) -> Failure | None:
        return None if error is None else Failure.of(error, rank=self.ranks.rank, **self._place())

    def _place(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "loader": self.loader, "step": self.batch}

    def _cancel(self) -> None:
        self._is_cancelled = True
        self._announce()
        self._unwind()

    def _unwind(self) -> None:
        self.thread.abandon()
        self._nudge()

    def _announce(self) -> None:
        self.ranks.announce(
            stop=self.is_stopping, suspend=self.is_suspending, cancel=self._is_cancelled
        )
        self._nudge()

    def _nudge(self) -> None:
        if (feed := self.feed) is not None:
            feed.nudge()

    def _main(self, work: Callable[[contextlib.ExitStack], T]) -> T:
        enter_thread(gpu := self.plan.stepper.gpu)
        with join_ranks(self, cuda=gpu is not None) as self.ranks, contextlib.ExitStack() as stack:
            try:
                self._announce()  # whatever came before the ranks had met
                self._begin()
                return work(stack)
            except BaseException as error:
                if (cause := self._fail(error)) is not None:
                    raise cause from None
                raise

    def _begin(self) -> None:
        plan, ranks = self.plan, self.ranks
        facts = RunFacts(
            thread=self.thread,
            loaders=list(plan.loaders.values()),
            trained=plan.loaders[plan.train_loader] if self.trains else None,
            ranks=ranks.size,
            prefetch=plan.prefetch,
            accumulate=plan.stepper.accumulate,
            checkpoint_every_steps=plan.checkpoint_every_steps,
        )
        self.supplies = RunSupplies(plan.loaders, facts, ranks)
        plan.stepper.begin(ranks, trains=self.trains)
        settings = plan.common_to_ranks() | self.supplies.common_to_ranks()
        ranks.start_alike(plan.stepper.module, settings | {"call": self.trains})
        self.has_folder = ranks.share(self.trains and plan.run_dir is not None)
        self.supplies.check(has_folder=self.has_folder)

    def _fail(self, error: BaseException) -> BaseException | None:
        """End all ranks, and record why. Return what to raise instead, if another is the cause."""
        own = None if isinstance(error, Abandoned) else self.failure(error)
        may_be_stuck = own is not None and is_sharded(self.plan.stepper.trainer.model)
        failures, cause = self.ranks.fail(own, others_may_be_stuck=may_be_stuck)
        try:
            self.saver.add_failures(failures, skipped=False)
        except OSError as trouble:
            (cause or error).add_note(f"This could not be written to errors.jsonl: {trouble}")
        return cause
