"""Real processes under SIGKILL. AIONET_KILLS=20 runs the long version."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.training.line import load, read_curve

KILLS = int(os.environ.get("AIONET_KILLS", "4"))


def bits(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.numpy().tobytes()
    if isinstance(value, dict):
        return {key: bits(part) for key, part in value.items()}
    return list(map(bits, value)) if isinstance(value, list | tuple) else value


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
