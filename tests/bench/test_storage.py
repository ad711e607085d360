"""Our side of the storage cases runs, and its checks catch planted faults."""

import numpy as np
import pytest

from bench.harness import Corrupt
from bench.storage import files, frames, games, tokens


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(games, "FILES", tmp_path)


def test_compressed_frames_run_intact_and_a_wrong_pixel_is_corrupt_data():
    with frames.sample("ours:Frames", {"compress": ["obs"]}, ["Breakout"], 1000) as run_round:
        assert set(run_round(0.001)) == {"value", "Breakout"}
    game, numbers = games.Game("Breakout", 1000, 2000), np.array([0, 500, 1999])
    batch = {name: column.copy() for name, column in game.expected(numbers).items()}
    assert game.check(batch, 3).tolist() == [0, 500, 1999]
    batch["next_obs"][1, -1, 40, 40] ^= 1
    with pytest.raises(Corrupt, match="next_obs"):
        game.check(batch, 3)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("operation", [tokens.add, tokens.sample])
def test_token_rows_run_intact(operation, padded):
    with operation(640, padded) as run_round:
        assert run_round(0.001) > 0


def test_a_token_in_the_wrong_row_is_corrupt_data():
    batch = tokens.columns_of(np.arange(tokens.WIDTH), padded=False)
    batch["tokens"].offsets[1] += 1
    with pytest.raises(Corrupt, match="tokens"):
        tokens.check_rows(batch, padded=False)


def test_rows_in_files_run_intact():
    with files.sample("ours:RowsInFiles", "vector", 2000, 256) as run_round:
        assert run_round(0.001) > 0
