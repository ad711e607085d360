"""What a run keeps on disk, and when."""

from typing import Any

from aionet._log import get_logger
from training._checkpoint import read_checkpoint, write_checkpoint
from training._config import config_as_toml
from training._run_folder import RunFolder
from training._state import Progress, RunState

log = get_logger(__name__)


class Journal:
    """Keeps nothing, for a run without a folder."""

    def begin(self, fresh: Progress) -> Progress:
        """Return the progress to go on from."""
        return fresh

    def add_epoch(self, progress: Progress) -> None:
        """Keep the epoch that `progress` has just completed."""

    def add_failure(self, error: Exception, **place: Any) -> None:
        """Keep a failure, and where it happened."""


class FolderJournal(Journal):
    """Keeps a run in its folder, and goes on from the last checkpoint there."""

    def __init__(self, folder: RunFolder, state: RunState, checkpoint_every: int | None) -> None:
        self._folder = folder
        self._state = state
        self._every = checkpoint_every

    def begin(self, fresh: Progress) -> Progress:
        if self._folder.last.exists():
            progress = self._resume(fresh)
        else:
            progress = fresh
            write_checkpoint(self._folder.last, self._state.capture(progress))
        self._folder.copy_last(self._labels(progress))
        self._folder.begin(config_as_toml(self._state.config), progress.columns, progress.history)
        return progress

    def add_epoch(self, progress: Progress) -> None:
        write_checkpoint(self._folder.last, self._state.capture(progress))
        self._folder.copy_last(self._labels(progress))
        self._folder.add_row(progress.history[-1])

    def add_failure(self, error: Exception, **place: Any) -> None:
        try:
            self._folder.add_failure(error, **place)
        except OSError as trouble:
            if place["skipped"]:
                raise
            error.add_note(f"This could not be written to errors.jsonl: {trouble}")

    def _resume(self, fresh: Progress) -> Progress:
        saved = read_checkpoint(self._folder.last)
        progress = self._state.restore(saved, fresh, source=str(self._folder.last))
        before, now = saved["config"], self._state.config
        if changed := sorted(key for key in {*before, *now} if before.get(key) != now.get(key)):
            log.warning("resuming with changed settings", keys=changed)
        log.info("resuming", after_epoch=progress.epoch)
        return progress

    def _labels(self, progress: Progress) -> list[object]:
        """The other names that the last checkpoint goes by."""
        if not progress.history:
            return [0]
        labels: list[object] = ["best"] if progress.best_epoch == progress.epoch else []
        if self._every and progress.epoch % self._every == 0:
            labels.append(progress.epoch)
        return labels
