"""The replay buffer in the run folder. It has a file of its own, so that epochs stay short."""

import asyncio
import math
from typing import Any, NoReturn

from aionet._internal import get_logger
from rbcore._internal import restore_table, save_table
from rbcore.service import Table
from training._folder.run_folder import LAST
from training._recipes.recipe import RecipeRun

_log = get_logger(__name__)

SNAPSHOT = "replay.snapshot"


class BufferSaver:
    """Only rank 0 has a run folder, so on the other ranks this does nothing."""

    def __init__(self, run: RecipeRun[Any], table: Table) -> None:
        self._run = run
        self._table = table
        self._path = run.folder / SNAPSHOT
        self._sampled_when_saved = 0

    async def restore(self) -> None:
        """Fill the table of a resumed run, or warn why not. Cancelling waits for the read."""
        run, table = self._run, self._table
        if run.place.rank or not (self._path.exists() and (run.folder / LAST).exists()):
            return
        if not run.resume:
            # It is from an attempt that saved no training, and a later resume must not find it.
            self._path.unlink()
            return
        try:
            await restore_table(table, self._path)
        except (OSError, ValueError) as error:
            _log.warning(f"the replay buffer is not restored: {error}")
            return
        self._sampled_when_saved = table.rows_sampled
        _log.info(f"Restored the replay buffer, with {len(table):,} steps.")

    async def keep_saved(self) -> NoReturn:
        """Save on a timer, and once more when cancelled. A failure to save is only logged."""
        interval = self._run.settings.snapshot_interval or math.inf
        if self._run.place.rank:
            await asyncio.Event().wait()
        # Held from the start, so that no interrupt can end the process before the save begins.
        with self._run.saving():
            try:
                while True:
                    await asyncio.sleep(interval)
                    await self._save()
            finally:
                await self._save()

    async def _save(self) -> None:
        # Until the learner draws, the runner has not accepted the folder, which may be another's.
        sampled = self._table.rows_sampled
        if sampled == self._sampled_when_saved:
            return
        try:
            await save_table(self._table, self._path)
        except OSError as error:
            _log.warning(f"the replay buffer could not be saved for --resume: {error}")
        else:
            self._sampled_when_saved = sampled
