"""The whole pipeline learns a chain's exact Q-values, and cannot with a bug in its data path."""

import numpy as np
import pytest
import torch

from tests.pipeline.envs import CHAIN_VALUES, GAMMA
from tests.training.cli.command import aionet, sets
from training._recipes import cartpole

TOLERANCE = 0.05


def largest_error(folder, module, **variables):
    settings = sets(
        env=f"{module}:Chain-v0",
        gamma=GAMMA,
        n_step=3,
        epsilon_final=1,
        learning_rate=4e-4,  # Adam keeps jittering about the answer, in proportion to this
        max_env_steps=7000,
        updates_per_epoch=256,
    )
    run = aionet("train", "cartpole", "--run-dir", "run", *settings, cwd=folder, **variables)
    assert run.returncode == 0, run.stderr

    checkpoint = torch.load(folder / "run" / "checkpoint_last.pth", weights_only=True)
    values = cartpole.network(checkpoint["model_state_dict"], "online")
    learned = values(torch.eye(5)).numpy() / cartpole.Settings().reward_scale
    return np.abs(learned - CHAIN_VALUES).max()


def test_the_pipeline_learns_the_values_of_a_chain_that_terminates_and_truncates(tmp_path):
    assert largest_error(tmp_path, "tests.pipeline.envs") < TOLERANCE


@pytest.mark.parametrize(
    "bug", ["next_obs off by one", "truncation as termination", "streams mixed"]
)
@pytest.mark.long
def test_a_planted_bug_fails_that_check_by_far(tmp_path, bug):
    assert largest_error(tmp_path, "tests.pipeline.planted", PLANTED_BUG=bug) > 10 * TOLERANCE
