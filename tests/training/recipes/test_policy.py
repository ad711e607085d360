"""`load_policy`, and a stored run that later releases must still read."""

import shutil

import pytest

import training
from tests.training.cli.command import ROOT, aionet, result_line, sets
from training._folder.checkpoint import write_checkpoint

STORED_RUN = ROOT / "tests" / "fixtures" / "dqn_run_v1"


def test_a_stored_run_gives_its_policy():
    assert training.load_policy(STORED_RUN)([1, 0, 0, 0, 0]) == 4  # the lane that pays


def test_a_stored_run_resumes(tmp_path):
    shutil.copytree(STORED_RUN, tmp_path / "run")
    changes = sets(goal=5, max_env_steps=2700)
    run = aionet("train", "cartpole", "--run-dir", "run", "--resume", *changes, cwd=tmp_path)
    result = result_line(run.stdout)
    assert result["env_steps"] - result["rows_inserted"] == 2112
    assert result["eval_return"] == 4
    assert "with an empty replay buffer" in run.stderr


def test_a_folder_without_a_checkpoint_is_named(tmp_path):
    with pytest.raises(training.CheckpointError, match=f"{tmp_path.name}.*no checkpoint"):
        training.load_policy(tmp_path)


def test_the_checkpoint_of_a_users_own_model_is_refused(tmp_path):
    write_checkpoint(tmp_path / "checkpoint_last.pth", {"config": {"width": 3}})
    with pytest.raises(training.CheckpointError, match="model_state_dict"):
        training.load_policy(tmp_path)
