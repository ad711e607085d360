"""The cases for Stable-Baselines3 run, and their check catches a planted fault."""

import pytest

from bench.cases.sb3 import KINDS
from bench.harness import Corrupt
from bench.sb3 import calls
from bench.storage import games


@pytest.mark.parametrize("name", ["compressed", "SB3, optimized"])
def test_adding_atari_steps_runs_intact(name, tmp_path, monkeypatch):
    monkeypatch.setattr(games, "FILES", tmp_path)
    with calls.timed(*KINDS[name], "Breakout", 1000, None) as run_round:
        assert run_round(0.001) > 0


def test_a_wrong_value_is_corrupt_data():
    steps = calls.Steps(None, 400)
    buffer = calls.filled(*KINDS["SB3"], steps, 400)
    steps.check(buffer)
    buffer.next_observations[::2, 0, 5] += 1
    with pytest.raises(Corrupt, match="next_obs"):
        steps.check(buffer)
