import re
import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium
import psutil
import pytest
import torch

from tests.waiting import PATIENCE, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "pendulum.py"
COMMAND = [sys.executable, "-W", "error", EXAMPLE]


def play(policy, seed):
    with gymnasium.make("Pendulum-v1") as env:
        obs, total = env.reset(seed=seed)[0], 0.0
        for _ in range(200):
            obs, reward, *_ = env.step(policy.act(obs))
            total += reward
    return total


@pytest.mark.timeout(900)
def test_the_example_averages_minus_200_or_better(tmp_path):
    command = [*COMMAND, "--run-dir", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert float(re.search(r"over 100 fresh episodes: (\S+)", result.stdout)[1]) >= -200

    model = runpy.run_path(str(EXAMPLE))["TD3"]()
    saved = torch.load(tmp_path / "checkpoint_last.pth", weights_only=True)
    model.load_state_dict(saved["model_state_dict"])
    assert sum(play(model.policy, seed) for seed in range(500, 600)) / 100 >= -200


def test_the_example_fails_rather_than_waits_when_its_actors_die():
    def both_actors():
        found = [child for child in process.children() if "spawn_main" in " ".join(child.cmdline())]
        return found if len(found) == 2 else None

    with psutil.Popen(COMMAND, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            for actor in wait_until(both_actors):
                actor.kill()
            _, errors = process.communicate(timeout=PATIENCE)
        finally:
            if process.poll() is None:
                process.kill()
    assert process.returncode == 1
    assert b"Every actor has died" in errors
    assert b"Traceback" not in errors
