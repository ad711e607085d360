"""The epoch loop. It is plain blocking code, on the run's own thread."""

import contextlib
import time
import warnings
from collections.abc import Iterator

from aionet._internal import get_logger
from training._epochs.active import ActiveRun
from training._epochs.epoch import Epoch
from training._epochs.saving import open_saver
from training._events import EpochEvent, Figures, RunResult
from training._folder.times import EpochTimes
from training._state.run import Resumed

log = get_logger(__name__)


def train(run: ActiveRun, stack: contextlib.ExitStack) -> RunResult:
    """Run the epochs that remain."""
    plan, ranks = run.plan, run.ranks
    saver = stack.enter_context(open_saver(plan, ranks, has_folder=run.has_folder))
    stack.callback(run.supplies.close)
    resumed, epoch = saver.restore(run.progress), None
    if resumed is not None:
        run.progress = resumed.progress
        if resumed.bookmarks and _has_epochs_left(run):
            epoch = Epoch(run, run.progress.epoch + 1, resumed.bookmarks)
            if ranks.any(not epoch.retrace(resumed.moment, stack)):
                stopped, suspended = ranks.any(run.is_stopping), ranks.any(run.is_suspending)
                return run.progress.result(stopped=stopped, suspended=suspended)
            _go_on_within_epoch(run, resumed)
    saver.begin(run.progress)
    run.saver = saver  # Only now, so that a refusal changes no file.
    run.supplies.begin(saver.unacknowledged)
    if ranks.rank == 0:
        watching = plan.watch.open(run.progress, saver.changes, is_within_epoch=epoch is not None)
        run.observer = stack.enter_context(watching)

    suspended = False
    while epoch is not None or (not ranks.any(run.is_stopping) and _has_epochs_left(run)):
        if epoch is None and (suspended := ranks.any(run.is_suspending)):
            break
        with _timing(run):
            suspended = _run_epoch(run, epoch or Epoch(run, run.progress.epoch + 1))
        if suspended:
            break
        epoch = None
    if suspended and run.has_folder:
        place = f"after step {run.progress.steps:,}, and saved in {str(plan.run_dir)!r}"
        how = "run it again to go on" if plan.resume else "go on with resume=True"
        run.observer.notice(f"suspended {place}: {how}.")
    elif _is_out_of_patience(run):
        run.observer.notice(f"no new best in {plan.patience} epoch(s). To go on, raise patience.")
    stopped = ranks.any(run.is_stopping) or _is_out_of_patience(run)
    return run.progress.result(stopped=stopped, suspended=suspended)


def evaluate(run: ActiveRun, stack: contextlib.ExitStack, epoch: int) -> dict[str, Figures]:
    """Return the figures of every loader and score, as they are in `epoch`."""
    stack.callback(run.supplies.close)
    stack.enter_context(run.plan.stepper.keeping_modes())
    figures = Epoch(run, epoch).run()
    assert figures is not None
    return figures


def _has_epochs_left(run: ActiveRun) -> bool:
    return run.progress.epoch < run.plan.epochs and not _is_out_of_patience(run)


def _is_out_of_patience(run: ActiveRun) -> bool:
    return run.plan.patience is not None and run.progress.epochs_since_best >= run.plan.patience


def _go_on_within_epoch(run: ActiveRun, resumed: Resumed) -> None:
    first, size = resumed.bookmarks[0], len(resumed.bookmarks)
    if any(bookmark.is_stopping for bookmark in resumed.bookmarks):
        run.is_stopping = True
    if size != run.ranks.size and first.rounds and run.ranks.rank == 0:
        warnings.warn(
            f"the checkpoint is from within epoch {run.epoch} of {size} rank(s), whose shards "
            f"differ from those of {run.ranks.size}. So the pass over "
            f"{list(run.plan.loaders)[first.passes]!r} starts again, with the saved model.",
            stacklevel=1,
        )


@contextlib.contextmanager
def _timing(run: ActiveRun) -> Iterator[None]:
    """Record an epoch's times, however it ends."""
    times = run.times = EpochTimes.zero(run.progress.epoch + 1)
    steps, started = run.progress.steps, time.monotonic()
    try:
        yield
    finally:
        times.steps, times.seconds = run.progress.steps - steps, time.monotonic() - started
        run.saver.add_times(times)


def _run_epoch(run: ActiveRun, epoch: Epoch) -> bool:
    """Return whether it was suspended."""
    plan, progress, started = run.plan, run.progress, time.monotonic()
    if (metrics := epoch.run()) is None:
        return epoch.is_suspended
    cells = {f"{group}_{name}": cell for group in metrics for name, cell in metrics[group].items()}
    cells |= {"epoch": run.epoch, "lr": epoch.bookmark.lr}
    row = {column: cells[column] for column in progress.columns}
    watched = progress.add(row)
    if epoch.has_stepped:
        plan.stepper.end_epoch(watched)
    plan.stepper.switch_optimizer(train=False)
    is_best, seconds = progress.best_epoch == run.epoch, time.monotonic() - started
    event = EpochEvent(
        run.epoch,
        progress.steps,
        dict(row),
        metrics,
        is_best,
        seconds,
        run.stop_run,
        run.ranks.rank,
    )
    for callback in plan.after_epoch:
        run.resolve(callback(event))
    run.saver.add_epoch(progress, run.supplies.before_checkpoint())
    run.supplies.after_checkpoint()
    run.observer.epoch_ended(event)
    log.info("epoch completed", row=row, is_best=is_best, seconds=round(seconds, 3))
    return False
