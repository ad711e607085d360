"""Mistakes that would otherwise train on wrong or partial games without a word."""

import pytest

from training.sources.selfplay import SelfPlayLoader, SelfPlayWorker, format_game
from training.sources.selfplay._folder import iteration_files

GAME = format_game(5, 7.5, [12, 7, 25, 25], result=-1)


@pytest.mark.parametrize(
    "mistake",
    [
        *({"colors": ["B", "W"]}, {"colors": [1]}, {"values": [[0], [0]]}, {"size": 26}),
        *({"result": float("nan")}, {"result": False}, {"result": "B+R"}),
        *({"moves": [1.7, 2]}, {"moves": [(0, 1), (1, 1)]}, {"visits": [[1] * 26]}),
    ],
    ids=str,
)
def test_format_game_names_the_argument_that_it_would_write_wrongly(mistake):
    with pytest.raises(ValueError, match=f"{next(iter(mistake))} must"):
        format_game(**{"size": 5, "komi": 7.5, "moves": [1, 2], "result": 1} | mistake)


async def test_half_a_game_in_the_middle_of_a_workers_file_is_skipped(tmp_path):
    (tmp_path / "iter-0-0.sgf").write_text(GAME.partition(";B[]")[0] + GAME)
    async with SelfPlayLoader(tmp_path, board_size=5, batch_size=2, moves_per_iter=2) as loader:
        assert len([batch async for batch in loader]) == 1
        assert (loader.positions, loader.skipped_games) == (4, 1)


@pytest.mark.parametrize("text", ["game1.sgf", "(;SZ[5];B[aa];W[b", GAME[:-2], "(;GM[3])"])
async def test_submit_refuses_what_is_not_whole_games_and_writes_nothing(tmp_path, text):
    async with (
        SelfPlayLoader(tmp_path, board_size=5, batch_size=2, address="tcp://127.0.0.1:0") as loader,
        SelfPlayWorker(loader.address, tmp_path, node=0) as worker,
    ):
        with pytest.raises(ValueError, match="the submitted text"):
            await worker.submit(text)
    assert not list(tmp_path.glob("iter-*"))


async def test_submit_refuses_games_of_another_size_than_the_learners(tmp_path):
    async with (
        SelfPlayLoader(tmp_path, board_size=9, batch_size=2, address="tcp://127.0.0.1:0") as loader,
        SelfPlayWorker(loader.address, tmp_path, node=0) as worker,
    ):
        await loader.load(tmp_path, 0)
        with pytest.raises(ValueError, match="size 5, but the learner's board_size is 9"):
            await worker.submit(GAME)
    assert not list(tmp_path.glob("iter-*"))


def test_a_node_that_reported_games_but_has_no_file_is_logged(tmp_path, caplog):
    (tmp_path / "iter-0-0.sgf").write_text(GAME)
    assert iteration_files(tmp_path, 0, {0, 1}) == [tmp_path / "iter-0-0.sgf"]
    assert "iter-0-1.sgf" in caplog.text
