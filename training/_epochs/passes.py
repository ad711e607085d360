"""One pass over a loader, in step with the other ranks.

In each round, every rank that still has a batch takes a step, and all vote on how it went. The
rounds of one group reach the model, the metrics and the bookmark together, or not at all.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from training._epochs.active import ActiveRun
from training._epochs.cursor import Cursor
from training._epochs.feeds import END, LATE
from training._errors import SetupError
from training._events import StepEvent
from training._metrics.base import Floats
from training._metrics.recorder import Measurements
from training._metrics.rows import doubt_about_rows
from training._ranks import StepVote
from training._trainer.steps import Attempt, Steps
from training._trainer.updates import TrainingSteps, Update, bad_gradients


@dataclass(slots=True)
class _Group:
    failures_before: int
    rounds: int = 0
    batches: int = 0
    """This rank's, failed ones too."""
    last: Attempt | None = None
    """This rank's last that did not fail."""
    is_last_measured: bool = True
    measured: list[list[Floats]] = field(default_factory=list)


class Pass:
    """`save` writes a checkpoint at the cursor's bookmark."""

    def __init__(
        self,
        run: ActiveRun,
        cursor: Cursor,
        steps: Steps,
        measurements: Measurements,
        save: Callable[[], None] | None,
    ) -> None:
        self._run = run
        self._cursor = cursor
        self._steps = steps
        self._measurements = measurements
        self._save = save
        self._supply = run.supplies[cursor.name]
        self._unsaved_groups = 0
        self._has_updated = False
        self._meets_after_step: bool | None = None  # until the ranks have agreed

    def run(self) -> StepVote:
        """Step until all ranks have run out, or one ends the pass. Return the last vote."""
        started = time.monotonic()
        try:
            while (vote := self._run_group()).active and not (vote.cut or vote.absent):
                pass
        finally:
            if self._cursor.is_trained:
                self._run.times.training_seconds += time.monotonic() - started
                self._run.times.waiting_seconds += self._cursor.waited
        if not (self._cursor.bookmark.rounds or vote.cut or vote.absent):
            self._check_may_be_empty()
        return vote

    def _run_group(self) -> StepVote:
        run, steps = self._run, self._steps
        group = _Group(run.progress.failures)
        try:
            while True:
                run.batch = self._cursor.bookmark.rounds + group.rounds + 1
                attempt, vote = self._round(begun=group.rounds > 0)
                is_over = vote.cut or not vote.active
                if vote.absent or (is_over and not group.rounds):
                    steps.drop()
                    run.progress.failures = group.failures_before
                    return vote
                is_last = is_over or group.rounds + 1 == steps.group_size
                if vote.active:
                    self._count(group, attempt, vote, is_last=is_last)
                if is_last:
                    break
            run.batch = self._cursor.bookmark.rounds + group.rounds
            counts, update = self._update(group, vote)
        except BaseException:
            steps.drop()
            raise
        self._end(group, counts=counts, update=update)
        return vote

    def _round(self, *, begun: bool) -> tuple[Attempt | None, StepVote]:
        batch = self._cursor.take(begun=begun)
        if self._steps.is_joint:
            return self._joint_round(batch)
        attempt = self._attempt(batch)
        vote = self._vote(attempt, is_late=batch is LATE)
        if vote.absent and vote.active and not (begun or vote.cut):
            # Other ranks have begun the group, and a step may change more than can be undone.
            if batch is LATE:
                attempt = self._attempt(batch := self._cursor.take(begun=True))
            vote = self._vote(attempt, is_late=batch is LATE)
        return attempt, vote

    def _joint_round(self, batch: object) -> tuple[Attempt | None, StepVote]:
        cursor, ranks = self._cursor, self._run.ranks
        vote = self._vote(
            None if batch is END or batch is LATE else Attempt(batch),
            is_late=batch is LATE,
            needy=batch is END and cursor.spare is LATE,
        )
        if vote.absent or vote.cut or not vote.active:
            return None, vote._replace(active=(), weights={})
        if vote.needy:
            lent = ranks.share(batch, source=vote.active[0])
            cursor.spare = lent if cursor.spare is LATE else cursor.spare
            ranks.any(False)  # so that no rank is in the model while another fails
        if (attempt := self._attempt(batch)) is None:
            return self._steps.stand_in(cursor.spare), self._vote(None)
        if attempt.error is None:
            cursor.spare = batch
        return attempt, self._vote(attempt)

    def _attempt(self, batch: object) -> Attempt | None:
        if batch is END or batch is LATE:
            return None
        self._supply.before_step()
        return self._steps.attempt(batch)

    def _vote(
        self, attempt: Attempt | None, *, is_late: bool = False, needy: bool = False
    ) -> StepVote:
        run = self._run
        absent = is_late and run.is_suspending
        vote = run.ranks.vote(
            weight=None if attempt is None else attempt.weight,
            failure=None if attempt is None else run.failure(attempt.error),
            cut=is_late and not absent,
            absent=absent,
            needy=needy,
        )
        if vote.absent:
            run.is_suspending = True
        return vote

    def _count(
        self, group: _Group, attempt: Attempt | None, vote: StepVote, *, is_last: bool
    ) -> None:
        run = self._run
        self._steps.count(attempt, vote)
        own = attempt if run.ranks.rank in vote.active else None
        group.rounds += 1
        if vote.failures:
            run.skip_or_raise(None if own is None else own.error, vote.failures)
        if own is None:
            return
        group.batches += 1
        run.observer.batch_done()
        if own.error is None:
            group.last, group.is_last_measured = own, False
            if not is_last:  # Nothing that may fail can come between a vote and its update.
                self._measure_last(group)

    def _update(self, group: _Group, vote: StepVote) -> tuple[bool, Update | None]:
        """Return whether the group's batches count, and its update if that reached the model."""
        run, steps = self._run, self._steps
        if not isinstance(steps, TrainingSteps):
            return True, None
        if not steps.has_batches:
            steps.drop()
            return False, None
        if vote.failures:
            run.ranks.any(False)  # Recording them may have failed.
        update = steps.update()
        if update.is_applied:
            return True, update
        failures = run.ranks.vote(failure=run.failure(update.error)).failures
        is_counted = steps.is_joint and run.progress.failures > group.failures_before
        if not (failures or is_counted) and steps.forgive_overflow():
            return True, None
        steps.drop()
        if failures:
            run.skip_or_raise(update.error, failures)
        elif not is_counted:
            error = bad_gradients(update.grad_norm)
            run.skip_or_raise(error, list(filter(None, [run.failure(error)])))
        return False, None

    def _end(self, group: _Group, *, counts: bool, update: Update | None) -> None:
        run = self._run
        for _ in range(group.batches):
            self._supply.batch_ended()
        if counts:
            self._measure_last(group)
            for parts in group.measured:
                self._measurements.add(parts)
        if update is not None:
            self._announce(group.last, update)
        self._cursor.mark(group.rounds, group.batches)
        if self._save is not None and (every := run.plan.checkpoint_every_steps):
            # Groups that make no step count too, or their rows would outgrow a queue.
            self._unsaved_groups += 1
            if self._unsaved_groups == every or (update and run.progress.steps % every == 0):
                self._save()
                self._unsaved_groups = 0

    def _measure_last(self, group: _Group) -> None:
        run, attempt = self._run, group.last
        if attempt is None or group.is_last_measured:
            return
        group.is_last_measured = True
        batch, outputs = attempt.batch, attempt.readable
        group.measured.append(self._measurements.measure(batch, outputs))
        if run.trains:
            self._cursor.feed.give_back(batch, attempt.outputs)
        cause = None if run.has_doubted_rows else doubt_about_rows(batch, outputs)
        if cause and (self._steps.group_size > 1 or self._measurements.weighs_by_rows(outputs)):
            run.doubt_rows(cause)

    def _announce(self, last: Attempt | None, update: Update) -> None:
        run = self._run
        run.progress.steps += 1
        if run.has_folder and not self._has_updated:
            self._has_updated = True
            run.plan.state.check_after_first_update()
        if self._meets_after_step is None:
            self._meets_after_step = run.ranks.any(self._supply.bounds_lag)
        if run.plan.after_step:
            batch, outputs = (None, {}) if last is None else (last.batch, last.outputs)
            event = StepEvent(
                run.epoch,
                run.progress.steps,
                batch,
                outputs,
                run.stop_run,
                run.ranks.rank,
                update.lr,
                update.grad_norm,
            )
            for callback in run.plan.after_step:
                run.resolve(callback(event))
        if self._meets_after_step:  # No rank may take a batch while another still publishes.
            run.ranks.any(True)

    def _check_may_be_empty(self) -> None:
        run, cursor = self._run, self._cursor
        if not run.ranks.any(cursor.feed.may_be_empty or (cursor.is_trained and run.is_stopping)):
            where = " on any rank" if run.ranks.size > 1 else ""
            raise SetupError(
                f"loader {cursor.name!r} gave no batch{where} in epoch {run.epoch}. Check its "
                "data, or set its may_be_empty attribute if that is expected."
            )
