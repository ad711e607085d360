import json
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "async_ppo.py"


def test_the_example_learns_from_rows_that_lag_by_at_most_one_version():
    ended = subprocess.run(
        [sys.executable, "-W", "error", EXAMPLE, "--updates=15"], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    result = json.loads(ended.stdout)
    assert result["eval_return"] > 150  # Random play returns about 22.
    assert result["max_lag"] == 1
