import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "offline_and_online.py"


def test_the_data_set_brings_the_goal_in_fewer_new_steps():
    command = [sys.executable, "-W", "error", EXAMPLE]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    both = int(re.search(r"with the data set: (\d+)", result.stdout)[1])
    alone = int(re.search(r"without it: (\d+)", result.stdout)[1])
    assert 1.5 * both < alone
