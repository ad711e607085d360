"""A worker process: it plays with the newest weights, and hands in its games."""

import asyncio
import contextlib
import os
from pathlib import Path
from typing import NoReturn

import numpy as np

from aionet import PeerLost
from training._recipes.go.games import Games
from training._recipes.go.settings import GoSettings
from training.sources.selfplay import SelfPlayWorker


async def work(
    node: int, settings: GoSettings, address: str, folder: Path, token: str | None
) -> None:
    os.dup2(2, 1)  # standard output carries the command's result
    with contextlib.suppress(PeerLost):  # the learner reports how its run ended
        await _play(settings, node, SelfPlayWorker(address, folder, node=node, token=token))


async def _play(settings: GoSettings, node: int, worker: SelfPlayWorker) -> NoReturn:
    from training._recipes.go.model import untrained_network  # The learner imports this file too.

    network = untrained_network(settings)
    async with worker:
        first = await worker.wait_for_model()
        games = Games(settings, np.random.default_rng([settings.seed, node, first.iteration]))
        loaded = None
        while True:
            if (model := await worker.wait_for_model()) is not loaded:
                network.load_weights(model.weights)
                loaded = model
            # A move can take long, and the loop must go on answering the learner.
            if ended := await asyncio.to_thread(games.advance, network.evaluate):
                await worker.submit("".join(record.as_sgf(settings.komi) for record in ended))
