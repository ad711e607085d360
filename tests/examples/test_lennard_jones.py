import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training.line import read_curve

EXAMPLE = Path(__file__).parents[2] / "examples" / "lennard_jones.py"


def test_the_example_beats_a_fifth_of_the_zero_force_error(tmp_path):
    command = [sys.executable, "-W", "error", EXAMPLE, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"Validation energy RMSE: [\d.]+ meV\n", result.stdout)
    force, zero = map(
        float, re.findall(r"(?:Validation force RMSE|zero force): ([\d.]+) meV/Å", result.stdout)
    )
    assert force < zero / 5
    assert float(read_curve(tmp_path)[-1]["validset_Force_RMSE"]) == pytest.approx(force, abs=1e-3)


def test_the_examples_labels_are_those_of_the_potential():
    example = runpy.run_path(str(EXAMPLE))
    sigma, epsilon = example["SIGMA"], example["EPSILON"]
    dimers = torch.zeros(2, 2, 3, dtype=torch.float64)
    dimers[:, 1, 0] = sigma * torch.tensor([1, 2 ** (1 / 6)], dtype=torch.float64)
    energy, forces = example["energy_and_forces"](example["lennard_jones"], dimers)
    assert energy.tolist() == pytest.approx([0, -epsilon])
    assert forces[:, 1, 0].tolist() == pytest.approx([24 * epsilon / sigma, 0])
