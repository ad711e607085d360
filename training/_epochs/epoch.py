"""One epoch's passes and scores, and the checkpoints from within it."""

import contextlib
import functools

from training._epochs.active import ActiveRun
from training._epochs.cursor import Cursor, length_of
from training._epochs.passes import Pass
from training._epochs.scores import as_figure
from training._events import Figures
from training._metrics.recorder import Measurements
from training._state.progress import Bookmark
from training._state.run import Moment
from training._trainer.updates import learning_rate


class Epoch:
    """It goes on from the `saved` bookmarks, one for each rank that there was, if there are any."""

    def __init__(self, run: ActiveRun, number: int, saved: list[Bookmark] | None = None) -> None:
        self._run = run
        self._names = list(run.plan.loaders)
        self._resources = contextlib.ExitStack()
        self._cursor: Cursor | None = None
        # More than one for a loader only if the run once had more ranks.
        self._measured: dict[str, list[Measurements]] = {}
        self.is_suspended = False
        self.bookmark = Bookmark(learning_rate(run.plan.stepper.trainer), run.progress.steps)
        run.epoch = number
        if saved:
            self._follow(saved)

    @property
    def has_stepped(self) -> bool:
        return self._run.progress.steps > self.bookmark.steps_before

    def retrace(self, moment: Moment, stack: contextlib.ExitStack) -> bool:
        """On a resume: find the place in the pass. Return false if the run is to end first."""
        if not self.bookmark.rounds:
            return True
        stack.push(self._resources)
        self._cursor = self._open(self._names[self.bookmark.passes])
        return self._cursor.retrace(moment)

    def run(self) -> dict[str, Figures] | None:
        """Return the figures, unless the epoch is suspended, or stopped before its first step."""
        run, figures = self._run, {}
        for index, name in enumerate(self._names):
            if index == self.bookmark.passes:
                self._run_pass(name)
                if self.is_suspended:
                    return None
                self.bookmark = self.bookmark.at_start_of(index + 1)
            figures[name] = self._figures(name)
            if not self.has_stepped and run.ranks.any(run.is_stopping):
                return None
        run.loader = run.batch = None
        if run.plan.scores:
            if run.ranks.any(run.is_suspending):
                self.is_suspended = True
                self._save(None)
                return None
            self._score(figures)
        return figures

    def _follow(self, saved: list[Bookmark]) -> None:
        ranks, recorder = self._run.ranks, self._run.plan.recorder
        if len(saved) == ranks.size:
            self.bookmark, names = saved[ranks.rank], self._names
        else:  # The shards are others now, so the pass starts again.
            self.bookmark = saved[0].at_start_of(saved[0].passes)
            names = self._names[: self.bookmark.passes]
        for earlier in saved[ranks.rank :: ranks.size]:
            for name in names:
                states = earlier.measured.get(name, ())
                self._measured.setdefault(name, []).extend(map(recorder._measurements, states))

    def _open(self, name: str) -> Cursor:
        return self._resources.enter_context(Cursor(self._run, name, self.bookmark))

    def _run_pass(self, name: str) -> None:
        run, stepper = self._run, self._run.plan.stepper
        if not self._measured.get(name):
            self._measured[name] = [run.plan.recorder._measurements()]
        is_trained = run.trains and name == run.plan.train_loader
        with stepper.steps(run.ranks, train=is_trained) as steps, self._resources:
            cursor, self._cursor = self._cursor or self._open(name), None
            if self.bookmark.in_eval_mode is not None:
                stepper.set_modes(self.bookmark.in_eval_mode)
            loader, done = run.plan.loaders[name], self.bookmark.batches
            run.observer.pass_began(run.epoch, name, done, lambda: length_of(loader))
            save = functools.partial(self._save, cursor) if is_trained and run.has_folder else None
            vote = Pass(run, cursor, steps, self._measured[name][0], save).run()
            self.is_suspended = vote.absent
            if vote.absent and (self.bookmark.passes or self.bookmark.rounds):
                self._save(cursor)  # First, since closing waits for a read that blocks.
        if vote.cut and not vote.absent:
            cursor.rewind()
        run.supplies[name].end_pass()

    def _figures(self, name: str) -> Figures:
        ranks = self._run.ranks
        own = [measurements.pack() for measurements in self._measured.get(name, ())]
        packs = [pack for each in [own, *ranks.collect(own)] for pack in each]
        # Schedulers and `best` act on the figures, so all ranks go by the same ones.
        return ranks.share(self._run.plan.recorder._measurements().figures(packs))

    def _score(self, figures: dict[str, Figures]) -> None:
        run, stepper = self._run, self._run.plan.stepper
        with stepper.steps(run.ranks, train=False):
            for (group, name), score in run.plan.scores.items():
                value = run.resolve(score(stepper.trainer.model))
                run.thread.check()  # Not before: the score may wait for the other ranks.
                value = None if run.ranks.rank else as_figure(name, value)
                figures.setdefault(group, {})[name] = run.ranks.share(value)

    def _save(self, cursor: Cursor | None) -> None:
        run = self._run
        if not run.has_folder:
            return
        bookmark, moment = (self.bookmark, {}) if cursor is None else cursor.for_checkpoint()
        bookmark.is_stopping = run.is_stopping
        bookmark.in_eval_mode = run.plan.stepper.in_eval_mode() if bookmark.rounds else None
        bookmark.measured = {
            name: [measurements.state() for measurements in each]
            for name, each in self._measured.items()
        }
        run.saver.add_steps(run.progress, run.supplies.before_checkpoint(), bookmark, moment)
        run.supplies.after_checkpoint()
