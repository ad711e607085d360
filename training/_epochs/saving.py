"""What a run keeps on disk, and when."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from aionet._internal import get_logger
from training._epochs.plan import RunPlan
from training._epochs.supplies import Unacknowledged
from training._folder.checkpoint import read_checkpoint, write_checkpoint
from training._folder.description import config_as_toml
from training._folder.run_folder import LAST, RunFolder, open_run_folder
from training._folder.times import EpochTimes
from training._ranks import Failure, Ranks
from training._state.hyperparameters import reconcile
from training._state.progress import Bookmark, RunProgress
from training._state.run import Moment, Resumed, RunState

log = get_logger(__name__)


@contextlib.contextmanager
def open_saver(plan: RunPlan, ranks: Ranks, *, has_folder: bool) -> Iterator["RunSaver"]:
    """Give this rank's saver. Only rank 0 touches the folder, and only its `run_dir` counts."""
    if not has_folder:
        yield RunSaver()
        return
    plan.state.begin()
    if plan.run_dir is None or ranks.rank:
        yield OtherRankSaver(plan.state, ranks)
    else:
        with open_run_folder(plan.run_dir, resume=plan.resume) as folder:
            yield FolderSaver(folder, plan.state, ranks, plan.checkpoint_every)


class RunSaver:
    """Keeps nothing, for a run without a folder."""

    changes: Sequence[str] = ()
    """After `restore`: how a resumed run differs from the one that was saved."""

    def __init__(self) -> None:
        self.unacknowledged: Unacknowledged = {}
        """After `restore`: what the checkpoint that the run resumes from lists."""

    def restore(self, fresh: RunProgress) -> Resumed | None:
        """Load the checkpoint to go on from, if there is one. No file changes."""
        return None

    def begin(self, progress: RunProgress) -> None:
        """Make the folder ready for the run."""

    def add_epoch(self, progress: RunProgress, unacknowledged: Unacknowledged) -> None:
        """Keep the epoch that `progress` has just completed."""

    def add_steps(
        self, progress: RunProgress, unacknowledged: Unacknowledged, place: Bookmark, at: Moment
    ) -> None:
        """Keep the run as it is within an epoch."""

    def add_failures(self, failures: Sequence[Failure], *, skipped: bool) -> None:
        """Keep the failures of one step, or those that end the run."""

    def add_times(self, times: EpochTimes) -> None:
        """Keep the times of an epoch, or of as much of it as was done."""


class OtherRankSaver(RunSaver):
    """Answers the `FolderSaver` of rank 0, from another rank."""

    def __init__(self, state: RunState, ranks: Ranks) -> None:
        super().__init__()
        self._state = state
        self._ranks = ranks
        self._resumes = False

    def restore(self, fresh: RunProgress) -> Resumed | None:
        saved: Any = self._ranks.share(None)
        if saved is None:
            return None
        resumed = self._state.restore(saved, fresh, source=LAST, rank=self._ranks.rank)
        self.unacknowledged, self._resumes = saved.get("unacknowledged", {}), True
        self._ranks.any(False)
        return resumed

    def begin(self, progress: RunProgress) -> None:
        if not self._resumes:
            self._answer(None, {})

    def add_epoch(self, progress: RunProgress, unacknowledged: Unacknowledged) -> None:
        self._answer(None, {})

    def add_steps(
        self, progress: RunProgress, unacknowledged: Unacknowledged, place: Bookmark, at: Moment
    ) -> None:
        self._answer(place, at)

    def _answer(self, place: Bookmark | None, at: Moment) -> None:
        self._ranks.collect(self._state.capture_rank(place, at))
        self._state.lend_shards()


class FolderSaver(RunSaver):
    """Keeps a run in its folder, and goes on from the last checkpoint there."""

    def __init__(self, folder: RunFolder, state: RunState, ranks: Ranks, every: int | None) -> None:
        super().__init__()
        self._folder = folder
        self._state = state
        self._ranks = ranks
        self._every = every
        self._settings = state.settings()
        self._is_within_epoch = False

    def restore(self, fresh: RunProgress) -> Resumed | None:
        if not self._folder.resumes:
            return self._ranks.share(None)
        saved = self._ranks.share(read_checkpoint(self._folder.last))
        resumed = self._state.restore(saved, fresh, source=str(self._folder.last), rank=0)
        self.unacknowledged = saved.get("unacknowledged", {})
        self._is_within_epoch = bool(resumed.bookmarks)
        self._keep_saved_settings(saved)
        self._ranks.any(False)  # No file changes until every rank has accepted the checkpoint.
        self.changes = list(self._changes(saved))
        for change in self.changes:
            log.warning(f"resuming, but {change}")
        log.info("resuming", after_epoch=resumed.progress.epoch)
        return resumed

    def begin(self, progress: RunProgress) -> None:
        if not self._folder.resumes:
            self._write_last(progress, {}, None, {})
        if not self._is_within_epoch:
            self._folder.copy_last(self._labels(progress))
        self._folder.begin(config_as_toml(self._state.config), progress.columns, progress.history)

    def add_epoch(self, progress: RunProgress, unacknowledged: Unacknowledged) -> None:
        self._write_last(progress, unacknowledged, None, {})
        self._folder.copy_last(self._labels(progress))
        self._folder.add_row(progress.history[-1])

    def add_steps(
        self, progress: RunProgress, unacknowledged: Unacknowledged, place: Bookmark, at: Moment
    ) -> None:
        self._write_last(progress, unacknowledged, place, at)

    def add_failures(self, failures: Sequence[Failure], *, skipped: bool) -> None:
        for failure in failures:
            self._folder.add_failure(vars(failure), skipped=skipped)

    def add_times(self, times: EpochTimes) -> None:
        try:
            self._folder.add_times(times)
        except OSError as error:  # It must not hide the run's own failure.
            log.warning("an epoch's times were not recorded", error=error)

    def _write_last(
        self,
        progress: RunProgress,
        unacknowledged: Unacknowledged,
        place: Bookmark | None,
        at: Moment,
    ) -> None:
        own = self._state.capture_rank(place, at)
        contents = self._state.capture(progress, [own, *self._ranks.collect(own)])
        contents["settings"] = {"given": self._settings, "reached": self._state.settings()}
        if unacknowledged:
            contents["unacknowledged"] = unacknowledged
        write_checkpoint(self._folder.last, contents)

    def _keep_saved_settings(self, saved: dict[str, Any]) -> None:
        given = self._settings
        kept, ignored = reconcile(given, self._state.settings(), saved.get("settings", {}))
        self._settings = kept
        if ignored:
            pairs = (f"{name} is {kept[name]!r}, not {given[name]!r}" for name in ignored)
            # Not a log line, which would be silent in a script that has not set up logging.
            warnings.warn(
                f"resuming {str(self._folder.path)!r} with the checkpoint's settings, and not "
                f"yours: {'; '.join(pairs)}. To change them, load the checkpoint's "
                "model_state_dict, and go on in a new run_dir with start_epoch=.",
                stacklevel=1,
            )

    def _changes(self, saved: dict[str, Any]) -> Iterator[str]:
        if (size := 1 + len(saved.get("ranks", ()))) != self._ranks.size:
            yield f"the number of ranks was {size} and is now {self._ranks.size}"
        before, now = saved["config"], self._state.config
        for key in sorted({*before, *now}):
            if before.get(key) != now.get(key):
                yield f"config {key} was {before.get(key)!r} and is now {now.get(key)!r}"

    def _labels(self, progress: RunProgress) -> list[object]:
        """The other names that the last checkpoint goes by."""
        if not progress.history:
            return [0]
        labels: list[object] = ["best"] if progress.best_epoch == progress.epoch else []
        if self._every and progress.epoch % self._every == 0:
            labels.append(progress.epoch)
        return labels
