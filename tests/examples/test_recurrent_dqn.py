import runpy
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "recurrent_dqn.py"


@pytest.fixture
def main():
    threads = torch.get_num_threads()
    yield runpy.run_path(str(EXAMPLE))["main"]
    torch.set_num_threads(threads)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_example_takes_the_right_door(main, seed):
    assert main(seed, memory=True) >= 0.95


@pytest.mark.long
def test_the_same_agent_without_memory_only_guesses(main):
    assert main(0, memory=False) < 0.6
