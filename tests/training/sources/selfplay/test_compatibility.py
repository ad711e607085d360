"""What a worker or a learner of another release relies on."""

from pathlib import Path

import numpy as np

from aionet._settings import ChannelSettings
from tests.aionet.channels import ScriptedDialer
from tests.training.sources.selfplay.marked_games import loader_for, one_pass
from training.sources.selfplay import format_game, read_games

GAMES = Path(__file__).parents[3] / "fixtures" / "selfplay-v1"


def test_a_stored_game_reads_as_it_was_played_and_is_written_alike():
    (game,) = read_games(GAMES / "iter-0-3.sgf")
    assert (game.size, game.komi, game.winner, game.moves.tolist()) == (3, 0.5, -1, [1, 9])
    assert np.argwhere(game.visits()).tolist() == [[0, 1], [0, 4], [1, 9]]
    numbers = {"visits": game.visits(), "values": game.values, "rewards": game.rewards}
    text = format_game(3, 0.5, game.moves, result=-1.5, **numbers)
    assert text == (GAMES / "iter-0-3.sgf").read_text()


async def test_the_messages_of_version_1_fill_an_iteration_from_a_stored_folder():
    options = {"board_size": 3, "moves_per_iter": 1, "weights": lambda: "w"}
    async with loader_for(GAMES, address="tcp://127.0.0.1:0", **options) as loader:
        await loader.load(GAMES, 0)
        dialer = ScriptedDialer(loader.address, ChannelSettings(), service="selfplay")
        channel = await dialer.open()
        try:
            news = {"iteration": 0, "open": True, "board_size": 3, "weights": "w"}
            assert await channel.recv() == news
            await channel.send({"node": 3, "iteration": 0, "moves": 2, "of a later release": 1})
            assert await channel.recv() == news | {"open": False, "weights": None}
            await one_pass(loader)
        finally:
            await dialer.close()
        assert loader.positions == 2
