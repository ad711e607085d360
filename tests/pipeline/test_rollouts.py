"""The short forms of `tests/soak/rollouts.py` and `tests/soak/pacing.py`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.soak import pacing


def test_the_run_goes_on_and_its_counts_add_up_whatever_is_killed():
    command = [sys.executable, "-m", "tests.soak.rollouts", "--kills", "5"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert list(json.loads(run.stdout)["kills"].values()) == [1] * 5


@pytest.mark.parametrize(("speed", "step_seconds"), [(10, 0.05), (0.1, 0.005)])
async def test_reserve_never_deadlocks_and_little_is_dropped(speed, step_seconds):
    assert (await pacing.run(speed, step_seconds, steps=20))["dropped"] < 0.05
