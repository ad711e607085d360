"""One rank's place in one pass over a loader: keeping it, and finding it again on a resume."""

import copy
import dataclasses
import time
import warnings
from collections.abc import AsyncIterable, Sized
from types import TracebackType
from typing import Any, Self

from training._epochs.active import ActiveRun
from training._epochs.feeds import END, LATE, open_feed
from training._errors import CheckpointError
from training._folder.run_folder import LAST
from training._state import generators
from training._state.progress import Bookmark
from training._state.run import Moment, is_stateful, refusal

# How long a group that has begun waits for a batch, in a run that has been asked to end.
_GRACE_SECONDS = 1.0


class Cursor:
    """`bookmark` moves only between groups, so it never counts a batch that may be dropped."""

    def __init__(self, run: ActiveRun, name: str, bookmark: Bookmark) -> None:
        plan = run.plan
        self.name = name
        self.bookmark = bookmark
        self.is_trained = run.trains and name == plan.train_loader
        self.has_run_out = bookmark.has_run_out
        self.spare: Any = LATE
        """A batch to stand in with."""
        self.waited = 0.0
        """The seconds that `take` has spent on the loader."""
        self._run = run
        self._loader: Any = plan.loaders[name]
        self._registered_as = plan.state.name_of(self._loader)
        is_saved = run.has_folder or self._registered_as is not None
        self._keeps_place = is_saved and is_stateful(self._loader)
        # Otherwise every batch that it gives is used, so it can wait to be asked for its place.
        self._may_run_ahead = isinstance(self._loader, AsyncIterable) or run.ranks.size > 1
        self._moment: Moment = {}
        self._loader_state: Any = None

    def __enter__(self) -> Self:
        run = self._run
        run.thread.check()
        run.loader, run.batch = self.name, None
        if not self.bookmark.rounds:
            self.mark()
            self.bookmark.generators = self._moment
        elif self.bookmark.generators:
            run.plan.state.return_to(self.bookmark.generators)
        self.feed = run.feed = open_feed(
            run.supplies[self.name].loader,
            epoch=run.epoch,
            prefetch=0 if self._keeps_place else run.plan.prefetch,
            thread=run.thread,
            gpu=run.plan.stepper.gpu,
            pins=run.plan.stepper.pins_batches,
        )
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._run.feed = None
        if error is None:
            self.feed.close()
        else:
            self.feed.abort(error)

    def take(self, *, begun: bool) -> Any:
        """Return the next batch, or `END`, or `LATE` if the run has been asked to end.

        A group that has `begun` is given some time to finish.
        """
        run, deadline = self._run, None
        while True:
            run.thread.check()
            timeout = None
            if run.is_suspending or (run.is_stopping and self.is_trained):
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
                if not begun or (timeout := deadline - time.monotonic()) <= 0:
                    return LATE
            asked = time.monotonic()
            batch = END if self.has_run_out else self.feed.take(timeout)
            self.waited += time.monotonic() - asked
            if batch is not LATE:
                break
        run.thread.check()
        self.has_run_out = batch is END
        is_unwanted = run.is_stopping and self.is_trained and not (begun or self._keeps_place)
        return LATE if is_unwanted else batch

    def mark(self, rounds: int = 0, batches: int = 0) -> None:
        """Between groups: move the bookmark on, and note what the next group may change."""
        bookmark = self.bookmark
        bookmark.rounds += rounds
        bookmark.batches += batches
        bookmark.has_run_out = self.has_run_out
        if self._keeps_place and self._may_run_ahead and self._needs_state:
            try:
                self._loader_state = copy.deepcopy(self._loader.state_dict())
            except Exception as error:  # It matters only if a checkpoint needs it.
                self._loader_state = error
        if self._run.has_folder:
            self._moment = self._run.plan.state.moment()

    def rewind(self) -> None:
        """After a stop: have a registered loader give again what no step has used."""
        if self._registered_as is not None and self._may_run_ahead:
            self._loader.load_state_dict(self._state())

    def for_checkpoint(self) -> tuple[Bookmark, Moment]:
        """Return the place of the last `mark`."""
        moment, began = self._moment, self.bookmark.generators
        assert began is not None
        began = {**began, "rng": generators.for_saving(began["rng"])}
        bookmark = dataclasses.replace(self.bookmark, generators=began, loader_state=None)
        if self._registered_as is not None:
            moment = {**moment, "state": {**moment["state"], self._registered_as: self._state()}}
        elif self._keeps_place and self._needs_state:
            bookmark.loader_state = self._state()
        bookmark.length = length_of(self._loader)
        return bookmark, moment

    def retrace(self, moment: Moment) -> bool:
        """Go to the bookmark, and then on from `moment`. Return false if the run is to end first.

        Raises:
            CheckpointError: the loader has become shorter, or does not take its state.
        """
        bookmark, source = self.bookmark, self._run.supplies[self.name].loader
        counts_on = hasattr(type(source), "_start_at")
        if self._keeps_place and self._registered_as is None and self._needs_state:
            try:
                self._loader.load_state_dict(bookmark.loader_state)
            except Exception as error:
                raise self._refusal(f"does not take its saved state ({error!r})") from error
        needed = bookmark.batches if counts_on else bookmark.length or 0
        if (length := length_of(self._loader)) is not None and length < needed:
            raise self._shorter(length, needed)
        if not counts_on and length is not None and length > (bookmark.length or length):
            warnings.warn(
                f"loader {self.name!r} had {bookmark.length:,} batches, and has {length:,}. The "
                f"run goes on after {bookmark.batches:,} of them, so this epoch may repeat rows.",
                stacklevel=1,
            )
        is_replayed = not (counts_on or self._keeps_place)
        if counts_on:
            source._start_at(bookmark.batches)  # type: ignore[union-attr]
        elif is_replayed and not self._replay():
            return False
        elif self._keeps_place and not self.has_run_out:
            self.feed.start()  # It may draw a seed, which the unbroken run drew long before.
        is_midway = is_replayed and not self.has_run_out
        self._run.plan.state.return_to(moment, sparing=self.name if is_midway else None)
        self.mark()
        return True

    @property
    def _needs_state(self) -> bool:
        is_midway = self.bookmark.batches > 0 and not self.bookmark.has_run_out
        return is_midway or self._registered_as is not None

    def _state(self) -> Any:
        if not self._may_run_ahead:
            return self._loader.state_dict()
        if isinstance(self._loader_state, Exception):
            raise self._loader_state
        return self._loader_state

    def _replay(self) -> bool:
        run, feed, done = self._run, self.feed, 0
        # Whatever the loader draws for the batches after these has to come from the saved moment.
        prefetch, feed.prefetch = feed.prefetch, 0
        while done < self.bookmark.batches:
            run.thread.check()
            if run.is_stopping or run.is_suspending:
                return False
            if (batch := feed.take(None)) is END:
                raise self._shorter(done, self.bookmark.batches)
            if batch is not LATE:
                self.spare, done = batch, done + 1
        feed.prefetch = prefetch
        return True

    def _shorter(self, length: int, needed: int) -> CheckpointError:
        return self._refusal(f"has {length:,} batches, and had at least {needed:,}")

    def _refusal(self, cause: str) -> CheckpointError:
        folder = self._run.plan.run_dir
        source = LAST if folder is None else str(folder / LAST)
        return refusal(source, f"it is from within an epoch, and loader {self.name!r} {cause}")


def length_of(loader: object) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except (TypeError, NotImplementedError):  # as a DataLoader over an IterableDataset does
        return None
