"""Real processes under SIGKILL. AIONET_KILLS=20 runs the long version."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training import preempted_runs
from tests.training.line import assert_same_run, bits, load, read_curve

KILLS = int(os.environ.get("AIONET_KILLS", "4"))


def test_a_run_killed_at_random_moments_ends_like_an_unbroken_one(tmp_path):
    command = [sys.executable, "-m", "tests.training.killed_runs", tmp_path, str(KILLS)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"

    curve, rows_left = read_curve(unbroken), list(map(int, result.stdout.split()))
    assert len(rows_left) == KILLS
    assert len(set(rows_left)) > KILLS // 2, "the kills were not spread over the run"
    assert max(rows_left) < len(curve)
    assert curve[-1]["lr"] != curve[0]["lr"]

    assert sorted(os.listdir(killed)) == sorted(os.listdir(unbroken))
    assert (killed / "lc.csv").read_bytes() == (unbroken / "lc.csv").read_bytes()
    assert load(killed / "checkpoint_best.pth")["epoch"] > 1
    for path in unbroken.glob("*.pth"):
        assert bits(load(killed / path.name)) == bits(load(path)), path.name


@pytest.fixture(scope="module")
def preempted(tmp_path_factory):
    root = tmp_path_factory.mktemp("preempted")
    command = [sys.executable, "-m", preempted_runs.__name__, root]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return root


@pytest.mark.timeout(600)  # Whichever comes first waits for all the runs.
@pytest.mark.parametrize("kind", preempted_runs.LOADERS)
@pytest.mark.long
def test_twenty_suspends_and_kills_within_epochs_change_no_bit(preempted, kind):
    broken, unbroken = preempted / kind / "broken", preempted / kind / "unbroken"
    formats = (preempted / kind / "formats").read_text().split()
    assert len(formats) == 20
    assert formats.count("2") >= 15
    assert_same_run(broken, unbroken)
    scale = load(unbroken / "checkpoint_last.pth")["scaler_state_dict"]["scale"]
    assert scale < 2**16, "no update overflowed"
