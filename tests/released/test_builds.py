"""The guard is worth nothing if both sides run the same code, or a broken build is kept."""

import subprocess
from pathlib import Path

import pytest

from tools.releases import ROOT, WORKING_TREE, BuildError, build_release

ORIGINS = """
import sys, aionet, rbcore.service, training.sources.selfplay
aionet.Sender, rbcore.service.Table, training.sources.selfplay.SelfPlayWorker
for name, module in sys.modules.items():
    if name.partition(".")[0] in ("aionet", "rbcore", "training"):
        print(module.__file__)
"""
# Counts its runs, and fails until it is allowed to pass.
SETUP = """
import pathlib, sys
with open("../../runs", "a") as runs:
    runs.write("x")
sys.exit(0 if pathlib.Path("../../allowed").exists() else "the compiler broke")
"""


def test_each_side_loads_only_its_own_modules(old):
    for build in (old, WORKING_TREE):
        files = subprocess.check_output([build.python, "-c", ORIGINS], text=True).splitlines()
        assert any(file.endswith(".so") for file in files)
        tops = {Path(file).relative_to(build.tree).parts[0] for file in files}
        assert tops == {"aionet", "rbcore", "training"}


def test_an_old_process_refuses_a_module_of_the_working_tree(old):
    result = subprocess.run([old.python, "-c", "import rbcore"], cwd=ROOT, capture_output=True)
    assert result.returncode == 1
    assert f"rbcore comes from {ROOT}/rbcore/__init__.py" in result.stderr.decode()


def git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


@pytest.fixture
def commit(tmp_path):
    """The first of two commits of a tiny project in `origin/`."""
    git("init", "--quiet", "origin")
    (tmp_path / "origin/setup.py").write_text(SETUP)
    (tmp_path / "origin/pyproject.toml").write_text("[project.scripts]\n")
    git("-C", "origin", "add", ".")
    for message in ("Release", "Go on"):
        git("-C", "origin", "commit", "--quiet", "--allow-empty", "--message", message)
    return git("-C", "origin", "rev-parse", "HEAD~")


def test_only_a_finished_build_is_kept(commit, tmp_path):
    places = {"repository": tmp_path / "origin", "kept": tmp_path / "kept"}
    with pytest.raises(BuildError, match="the compiler broke"):
        build_release(commit, **places)
    (tmp_path / "allowed").touch()
    assert build_release(commit, **places) == build_release(commit, **places)
    assert (tmp_path / "runs").read_text() == "xx"


def test_a_shallow_clone_is_told_how_to_get_its_history(commit, tmp_path):
    git("clone", "--quiet", "--depth=1", (tmp_path / "origin").as_uri(), "shallow")
    with pytest.raises(BuildError, match=f"{commit} is not in .*git fetch --unshallow"):
        build_release(commit, repository=tmp_path / "shallow", kept=tmp_path / "kept")
