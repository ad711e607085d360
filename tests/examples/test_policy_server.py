import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "policy_server.py"


def test_the_policy_server_balances_every_pole_and_batches_its_calls():
    command = [sys.executable, "-W", "error", EXAMPLE, "--actors", "3", "--episodes", "2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    # An actor that got another's actions would drop its pole within a few dozen steps.
    assert "Mean return of 6 episodes: 500.0" in result.stdout
    calls, passes = map(int, re.search(r"(\d+) calls took (\d+) forward", result.stdout).groups())
    assert calls == 6 * 500
    assert calls / 3 <= passes < calls
