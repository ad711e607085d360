import dataclasses
import tomllib

import pytest

from tests.training.cli.command import aionet
from training._recipes.dqn.settings import DQNSettings


def test_config_prints_every_setting_and_reads_its_own_output(tmp_path):
    printed = aionet("config", "cartpole", "--set", "env=Acrobot-v1", cwd=tmp_path).stdout
    values = tomllib.loads(printed)
    assert list(values) == ["recipe", *dataclasses.asdict(DQNSettings())]
    assert values["env"] == "Acrobot-v1"
    (tmp_path / "mine.toml").write_text(printed)
    assert aionet("config", "mine.toml", cwd=tmp_path).stdout == printed


def test_set_wins_over_the_file_which_wins_over_the_defaults(tmp_path):
    (tmp_path / "mine.toml").write_text("actors = 3\nn_step = 2\n")
    values = tomllib.loads(aionet("config", "mine.toml", "--set", "actors=4", cwd=tmp_path).stdout)
    assert (values["actors"], values["n_step"], values["batch_size"]) == (4, 2, 128)


@pytest.mark.parametrize("arguments", ["--help", "train --help", "config cartpole"])
def test_help_and_config_load_nothing_heavy(tmp_path, arguments):
    run = aionet(*arguments.split(), cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert run.returncode == 0
    assert "argparse" in imported
    assert not imported & {"torch", "gymnasium", "numpy"}
