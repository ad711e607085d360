"""Recipes as files that users copy and change."""

import ast
import importlib
import shutil
from pathlib import Path

import pytest

import rbcore
import training
from tests.training.cli.command import aionet, assert_refused, result_line, sets, snippets, started
from tests.waiting import PATIENCE
from training._recipes import COPYABLE, RECIPES

PACKAGES = ("aionet", "rbcore", "training")
# A network with another activation and no dueling head, and another loss.
CHANGES = {
    "(features @ weight.T + bias).clip(min=0)": "abs(features @ weight.T + bias)",
    "outputs[..., :1] + advantages - advantages.mean(-1, keepdims=True)": "advantages",
    "functional.mse_loss": "functional.smooth_l1_loss",
}


def source_of(name):
    return Path(importlib.util.find_spec(RECIPES[name]).origin).read_text()


def private_uses(source):
    """Yield each private attribute, and each name that its module does not export."""
    modules = {}
    for node in ast.walk(tree := ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                modules[alias.asname or alias.name] = name
    names = list(modules.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if node.attr.startswith("_") and not node.attr.endswith("__"):
                yield node.attr
            first, _, rest = ast.unparse(node).partition(".")
            if first in modules and rest.isidentifier():
                names.append(f"{modules[first]}.{rest}")
    for name in names:
        parent, _, last = name.rpartition(".")
        if name.partition(".")[0] in PACKAGES and parent:
            is_exported = last in getattr(importlib.import_module(parent), "__all__", ())
            if "._" in name or not (is_exported or name in ("training.recipes", "rbcore.service")):
                yield name


@pytest.mark.parametrize("name", COPYABLE)
def test_a_recipe_is_one_short_file_of_public_names(name):
    assert list(private_uses(source_of(name))) == []
    assert source_of(name).count("\n") <= 400


def test_that_check_sees_private_names():
    source = "import rbcore\nfrom training._errors import RunFailed\nrbcore.lazy_loader, run._run"
    assert len(list(private_uses(source))) == 3


def copy_of_cartpole(folder, changes=()):
    assert aionet("new", "cartpole", "mine.py", cwd=folder).returncode == 0
    text = (folder / "mine.py").read_text()
    for old, new in dict(changes).items():
        assert old in text
        text = text.replace(old, new)
    (folder / "mine.py").write_text(text)


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copy")
    copy_of_cartpole(folder, CHANGES)
    run = aionet("train", "mine.py", *sets(goal=150), cwd=folder)
    assert run.returncode == 0, run.stderr
    assert result_line(run.stdout)["run_dir"] == "runs/mine-1"
    return folder


def test_a_changed_copy_learns_and_its_run_needs_the_file(solved):
    assert_refused(aionet("eval", "runs/mine-1", cwd=solved), "'mine.py'", "--recipe")
    assert_refused(aionet("train", "runs/mine-1/config.toml", cwd=solved), "--recipe")
    with pytest.raises(ValueError, match="recipe="):
        training.load_policy(solved / "runs/mine-1")

    shutil.copy(solved / "mine.py", solved / "renamed.py")
    scored = aionet("eval", "runs/mine-1", "--recipe", "renamed.py", cwd=solved)
    assert result_line(scored.stdout)["eval_return"] > 100
    assert training.load_policy(solved / "runs/mine-1", recipe=solved / "mine.py")([0] * 4) in (
        0,
        1,
    )
    shown = aionet("config", "runs/mine-1/config.toml", "--recipe", "mine.py", cwd=solved)
    assert "goal = 150" in shown.stdout


def test_a_copy_resumes_with_a_guest_that_has_the_file(solved):
    steps = len(rbcore.load(solved / "runs/mine-1/replay.snapshot"))
    changes = sets(goal=1000, max_env_steps=steps + 1500, actors=0, address="unix://socket")
    act = ["act", "unix://socket", "--timeout", PATIENCE]
    with started("train", "mine.py", "--run-dir", "runs/mine-1", "--resume", *changes, cwd=solved):
        refused = aionet(*act, cwd=solved)
        joined = aionet(*act, "--recipe", "mine.py", cwd=solved)
    assert (refused.returncode, joined.returncode) == (2, 0), joined.stderr
    assert "--recipe" in refused.stderr
    assert result_line(joined.stdout)["env_steps"] > 1000


def test_new_never_overwrites_a_file(tmp_path):
    (tmp_path / "mine.py").write_text("mine")
    assert_refused(aionet("new", "cartpole", "mine.py", cwd=tmp_path), "'mine.py'", "exists")
    assert (tmp_path / "mine.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("import itertools", "import itertool", "ModuleNotFoundError"),
        ("settings: Settings = run.settings", "open('nowhere')", "FileNotFoundError"),
        ("mse_loss(values, wanted)", "mse_loss(values, wonted)", "NameError"),
        ("prefetch=4", "prefetch=-4", "prefetch"),
        ("fallen = min(1.0,", "fallen = min(1 / 0,", "ZeroDivisionError"),
    ],
)
@pytest.mark.long
def test_a_mistake_shows_the_users_own_traceback(tmp_path, old, new, error):
    copy_of_cartpole(tmp_path, {old: new})
    run = aionet("train", "mine.py", *sets(actors=1), cwd=tmp_path)
    assert run.returncode == 1
    assert error in run.stderr
    assert any(line.startswith("  File") and "mine.py" in line for line in run.stderr.splitlines())


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("async def act", "async def play", "async def act"),
        ("class Settings(recipes.Settings)", "class Settings", "training.recipes.Settings"),
    ],
)
def test_a_file_that_lacks_a_part_is_refused(tmp_path, old, new, words):
    copy_of_cartpole(tmp_path, {old: new})
    assert_refused(aionet("train", "mine.py", cwd=tmp_path), words)


def test_the_manuals_smallest_recipe_runs(tmp_path):
    (code,) = snippets("reference/recipe-file.md")
    (tmp_path / "small.py").write_text(code)
    assert result_line(aionet("train", "small.py", cwd=tmp_path).stdout)["mean_reward"] == 1


def test_the_manuals_other_network_learns(tmp_path):
    line, functions = snippets("howto/recipes.md")
    source = source_of("cartpole")
    old_line = source[source.index("online.layers = ") :].partition("\n")[0]
    old_function = source[source.index("def network(") : source.index("def policy(")]
    copy_of_cartpole(tmp_path, {old_line: line, old_function: functions})
    run = aionet("train", "mine.py", *sets(goal=100, actors=1, eval_episodes=20), cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert result_line(run.stdout)["eval_return"] >= 100
    assert "Warning" not in run.stderr
