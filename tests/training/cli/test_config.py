import dataclasses
import tomllib

import pytest

from tests.training.cli.command import ROOT, aionet
from training._cli.choice import choose
from training._recipes import RECIPES
from training._recipes.cartpole import Settings
from training._recipes.settings import as_mapping


def test_config_prints_every_setting_and_reads_its_own_output(tmp_path):
    printed = aionet("config", "cartpole", "--set", "env=Acrobot-v1", cwd=tmp_path).stdout
    values = tomllib.loads(printed)
    assert list(values)[:2] == ["recipe", "env"]
    assert values.keys() == {"recipe", *dataclasses.asdict(Settings())}
    assert values["env"] == "Acrobot-v1"
    (tmp_path / "mine.toml").write_text(printed)
    assert aionet("config", "mine.toml", cwd=tmp_path).stdout == printed


def test_set_wins_over_the_file_which_wins_over_the_defaults(tmp_path):
    (tmp_path / "mine.toml").write_text("actors = 3\nn_step = 2\n")
    values = tomllib.loads(aionet("config", "mine.toml", "--set", "actors=4", cwd=tmp_path).stdout)
    assert (values["actors"], values["n_step"], values["batch_size"]) == (4, 2, 128)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("sac.toml", "target_entropy = -2", "'target_entropy'.*no line recipe =.*cartpole"),
        ("MINE.PY", "import training", "must end in .py"),
    ],
)
def test_a_file_that_is_taken_for_another_kind_says_so(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=cause):
        choose(str(tmp_path / name), [])


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_stored_settings_of_each_recipe_keep_their_values(recipe):
    path = ROOT / "tests" / "fixtures" / "settings-v1" / f"{recipe}.toml"
    stored, choice = tomllib.loads(path.read_text()), choose(str(path), [])
    read = {"recipe": choice.name, **as_mapping(choice.settings)}
    assert {key: read[key] for key in stored} == stored
