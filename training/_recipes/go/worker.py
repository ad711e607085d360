"""A worker process: it plays with the newest weights, and hands in its games."""

import asyncio
import contextlib
from typing import Any, NoReturn

import numpy as np

from aionet import PeerLost
from training._recipes.children import receive_job
from training._recipes.go.games import Games
from training._recipes.go.settings import GoSettings
from training.sources.selfplay import SelfPlayWorker


async def _work(job: dict[str, Any]) -> NoReturn:
    # Only now, so that a learner that dies while torch loads still ends this process.
    from training._recipes.go.model import untrained_network

    settings, node = GoSettings(**job["settings"]), job["node"]
    network = untrained_network(settings)
    async with SelfPlayWorker(
        job["address"], job["folder"], node=node, token=job["token"]
    ) as worker:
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


if __name__ == "__main__":
    with contextlib.suppress(PeerLost):
        asyncio.run(_work(receive_job()[1]))
