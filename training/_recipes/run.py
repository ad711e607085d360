"""What a recipe's `train` is given."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Any

from aionet._internal import to_the_end
from rbcore.service import ReplayServer, Table
from training._actors.actors import Actors
from training._recipes.hosting import finish_remote_actors, local_actors, serving
from training._recipes.job import REPLAY, Job
from training._recipes.recipe import RecipeRun
from training._recipes.snapshots import BufferSaver

if TYPE_CHECKING:
    from training._epochs.runner import EpochRunner
    from training._events import RunResult
    from training._recipes.recipe_file import FileRecipe


class Run:
    """One use of `aionet train`. The command has dealt with flags, settings, TLS and ranks.

    Attributes:
        settings: the recipe's `Settings`, checked.
        folder: the run folder, which only rank 0 may touch.
        resume: whether `--resume` was given.
        rank: this learner's number under torchrun, from 0.
        ranks: how many learners there are.
    """

    def __init__(self, run: RecipeRun[Any], recipe: "FileRecipe") -> None:
        self.settings: Any = run.settings
        self.folder, self.resume = run.folder, run.resume
        self.rank, self.ranks = run.place.rank, run.place.size
        self._run, self._recipe = run, recipe
        self._actors: Actors | None = None
        self._saving: asyncio.Task[Any] | None = None
        self._restored_rows = 0

    @property
    def runner_options(self) -> dict[str, Any]:
        """The keywords that give an `EpochRunner` this run's folder, settings and resume."""
        return self._run.runner_options

    @contextlib.asynccontextmanager
    async def serve(
        self, tables: Mapping[str, Table], *, needs_all_actors: bool = False, **options: Any
    ) -> AsyncIterator[ReplayServer]:
        """Serve the tables, and run the recipe's `act` in `settings.actors` processes.

        `aionet act` adds more. When the block ends, or is cancelled, so do the run's own actors.

        Args:
            tables: by name. One called "replay" is saved in the folder, and `--resume` restores it.
            needs_all_actors: fail the run once any of its own actors has failed for good, and not
                only when all have. That suits actors with different roles.
            options: more keywords for `ReplayServer`.

        Raises:
            InputError: the address cannot be used.
        """
        run = self._run
        saver = BufferSaver(run, tables[REPLAY]) if REPLAY in tables else None
        if saver is not None:
            await saver.restore()
            self._restored_rows = tables[REPLAY].rows_inserted
        explored = self._restored_rows // max(run.settings.actors, 1)
        job = Job(self._recipe, run.settings, explored)
        async with serving(run, tables, job, options) as server:
            if saver is not None:
                self._saving = asyncio.create_task(saver.keep_saved())
            try:
                actors = local_actors(run, job, server.address, needs_all=needs_all_actors)
                async with actors as self._actors:
                    yield server
            finally:
                if self._saving is not None:
                    self._save_at_last()
                    await to_the_end(asyncio.wait([self._saving]))
            await finish_remote_actors(server)

    async def train(self, runner: "EpochRunner") -> "RunResult":
        """Await `runner.run()`, inside `serve`. SIGTERM suspends it, and cancelling cancels it.

        Args:
            runner: made with `runner_options`. Whatever its run raises passes through.

        Raises:
            RunFailed: the run's own actors have failed for good: all, or one that it needs.
            RankError: another rank has failed or gone.
        """
        if self._actors is None:
            return await self._run.train(runner)
        running = asyncio.create_task(self._actors.supervise(self._run.train(runner)))
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError:
            self._save_at_last()  # now, because the runner may be stuck
            running.cancel()
            await to_the_end(running)
            raise
        return running.result()

    def last_checkpoint(self) -> dict[str, Any] | None:
        """Read the checkpoint that the runner will resume from, on rank 0. None if there is none.

        It is for what actors need before the first step. It blocks, so call it off the event loop.

        Raises:
            CheckpointError: the file is damaged, or of a newer release.
        """
        from training._folder.checkpoint import read_checkpoint
        from training._folder.run_folder import LAST

        last = self.folder / LAST
        return read_checkpoint(last) if self.resume and not self.rank and last.exists() else None

    def progress(self, done: int, total: int, figures: Mapping[str, float]) -> None:
        """Update the command's progress bar. On ranks other than 0 it does nothing.

        Args:
            done, total: the steps that are over, and the run's budget.
            figures: the latest values to show beside the bar, by name.

        Raises:
            TypeError, ValueError: a figure that is shown is not a number.
        """
        if not self.rank:
            self._run.progress(done, total, figures)

    def _save_at_last(self) -> None:
        if self._saving is not None and not self._saving.cancelling():
            self._saving.cancel()

    def _share(self, subject: str, find: Callable[[], Any]) -> Any:
        return self._run.place.share(subject, find)
