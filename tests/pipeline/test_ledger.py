"""The short form of `tests/soak/ledger.py`."""

import json
import subprocess
import sys
from pathlib import Path


def test_every_flushed_row_is_counted_exactly_once_whatever_is_killed():
    command = [sys.executable, "-m", "tests.soak.ledger", "--kills", "12"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads(run.stdout)
    assert report["flushed and counted once"] == report["flushed"] > 0
    assert report["counted more than once"] == report["counted but never sent"] == 0
    assert report["cut connections"] > 0
    assert len(report["kills"]) == 6
    assert all(report["kills"].values())
