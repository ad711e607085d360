"""`learn` or `play ADDRESS`, for two iterations, with the games in `games/`."""

import asyncio
import itertools
import sys

import numpy as np
from talk import TOKEN, hear, plain, say

from training.sources.selfplay import SelfPlayLoader, SelfPlayWorker, format_game

GAMES = [[12, 7, 6, 8, 25, 25], [0, 1, 24, 5, 3, 25, 25]]


async def learn():
    rounds = itertools.count()
    loader = SelfPlayLoader(
        "games",
        board_size=5,
        batch_size=8,
        batches=2,
        moves_per_iter=5,
        address="tcp://127.0.0.1:0",
        token=TOKEN,
        weights=lambda: {"w": np.full(2, next(rounds), np.float32)},
    )
    async with loader:
        say(loader.address)
        passes = []
        for _ in GAMES:
            batches = [plain(batch) async for batch in loader]
            passes.append({"batches": batches, "positions": loader.positions})
        say(passes)
        await hear()


async def play(address):
    models = []
    async with SelfPlayWorker(address, "games", node=3, token=TOKEN) as worker:
        for iteration, moves in enumerate(GAMES):
            while (model := await worker.wait_for_model()).iteration < iteration:
                await asyncio.sleep(0.005)
            models.append([model.iteration, model.board_size, model.weights["w"].tolist()])
            visits = 3 * np.eye(26, dtype=np.int64)[moves] + np.eye(26, dtype=np.int64)[25]
            await worker.submit(format_game(5, 7.5, moves, result=1 - 2 * iteration, visits=visits))
        say(models)
        await hear()


asyncio.run({"learn": learn, "play": play}[sys.argv[1]](*sys.argv[2:]))
