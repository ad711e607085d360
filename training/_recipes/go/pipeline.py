"""A whole run: the loader, the worker processes that fill it, and the learner."""

import asyncio
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from aionet._internal import get_logger
from training._actors.actors import Actors
from training._errors import InputError
from training._recipes.go.settings import GoSettings
from training._recipes.go.worker import work
from training._recipes.recipe import Outcome, RecipeRun
from training.sources.selfplay import Game, SelfPlayLoader
from training.sources.selfplay._folder import record_files
from training.sources.selfplay._sgf import scan_games

if TYPE_CHECKING:
    from training._recipes.go.learner import GoLearner

_log = get_logger(__name__)

_GAMES_FOLDER = "games"


async def train(run: RecipeRun[GoSettings]) -> Outcome:
    """Train until the goal is reached or a budget is spent, and score the best network.

    Cancelling it ends the workers, and leaves the last checkpoint.

    Raises:
        InputError: the settings cannot be used.
        DataError: the records cannot be used.
        RunFailed: every worker has died, or no iteration ended in time.
    """
    if run.place.size > 1:
        raise InputError("the go recipe has one learner. Start it without torchrun.")
    if run.security.context:
        raise InputError("the go recipe's workers are local, and use no TLS. Drop --tls-cert.")
    if run.security.token_file and run.settings.records:
        raise InputError("with records, the go recipe has no workers to admit. Drop --token-file.")
    deadline = asyncio.get_running_loop().time() + run.settings.max_seconds
    learn = _learn_from_records if run.settings.records else _learn_from_self_play
    learner = await learn(run, deadline)
    return await asyncio.to_thread(learner.outcome)


async def _learn_from_self_play(run: RecipeRun[GoSettings], deadline: float) -> "GoLearner":
    settings, folder, token = run.settings, run.folder / _GAMES_FOLDER, run.security.token
    if not run.resume and await asyncio.to_thread(lambda: any(folder.glob("iter-*.sgf"))):
        raise InputError(
            f"{str(folder)!r} already holds games, which the workers would add to. Choose another "
            "--run-dir; to train on those games, give their folder with --set records=FOLDER."
        )
    learner = await asyncio.to_thread(_make_learner, run, settings)
    async with SelfPlayLoader(
        folder,
        board_size=settings.size,
        batch_size=settings.batch_size,
        address="tcp://127.0.0.1:0",
        token=token,
        seed=settings.seed,
        moves_per_iter=settings.moves_per_iter,
        max_iters=settings.max_iters,
        batches=settings.batches,
        threads=1,
        weights=learner.network.weights,
    ) as loader:
        _log.info(f"Playing {settings.size}x{settings.size} Go in {run.folder}.")
        args = (settings, loader.address, folder, token)
        async with Actors(work, settings.workers, args=args, restarts=0, name="worker") as workers:
            await workers.supervise(learner.train(loader, deadline))
    return learner


async def _learn_from_records(run: RecipeRun[GoSettings], deadline: float) -> "GoLearner":
    files, size = await asyncio.to_thread(_find_records, run.settings)
    settings = dataclasses.replace(run.settings, board_size=size)
    async with SelfPlayLoader.from_records(
        files,
        board_size=size,
        batch_size=settings.batch_size,
        seed=settings.seed,
        batches=settings.batches,
        threads=1,
    ) as loader:
        _log.info(f"Training on {loader.positions:,} {size}x{size} positions in {run.folder}.")
        learner = await asyncio.to_thread(_make_learner, run, settings)
        await learner.train(loader, deadline)
    return learner


def _make_learner(run: RecipeRun[GoSettings], settings: GoSettings) -> "GoLearner":
    from training._recipes.go.learner import GoLearner  # Loading torch takes seconds.

    return GoLearner(run, settings)


def _find_records(settings: GoSettings) -> tuple[list[Path], int]:
    """Return the files of records, and the size of board to train on."""
    path = Path(settings.records).expanduser()
    if not path.exists():
        raise InputError(f"records: {str(path)!r} does not exist. Give a folder of SGF files.")
    try:
        files = record_files(path)
    except FileNotFoundError as error:
        raise InputError(f"records: {error}") from None
    sizes = (game.size for file in files for game in scan_games(file) if isinstance(game, Game))
    # With no game at all, the loader says what is wrong with the files.
    return files, next(sizes, settings.size) if settings.board_size == "auto" else settings.size
