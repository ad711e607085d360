"""Installs the last commit in three ways, each into a clean environment outside the checkout.

It takes some minutes, so `make test-installs` runs it, and `make test` does not.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.training.cli.command import result_line, sets
from tests.training.recipes.test_copies import CHANGES

ROOT = Path(__file__).parents[1]
PINNED = ("--constraint", ROOT / "constraints.txt")
UNSET = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "CC", "CXX", "MAKEFLAGS")
CLEAN = {key: value for key, value in os.environ.items() if key not in UNSET}
SHORT_SAC = sets(warmup_steps=500, max_env_steps=1000, updates_per_epoch=200, eval_episodes=2)

# With no type information, each of these would be Any, and no mistake would show.
USER_PROGRAM = """\
import aionet, rbcore, training
aionet.Sender("tcp://127.0.0.1:1", name=1)
rbcore.ReplayBuffer(10).sample(4).indexes
training.Mean("Loss")
"""


def run(*command, cwd, status=0, **variables):
    """Return the command's standard output and error, once it has ended with `status`."""
    result = subprocess.run(command, cwd=cwd, env=CLEAN | variables, capture_output=True, text=True)
    assert result.returncode == status, f"{command}\n{result.stdout}\n{result.stderr}"
    return result.stdout, result.stderr


def check_missing_compiler(sdist, work):
    command = (sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist)
    assert "apt-get install build-essential" in "".join(
        run(*command, cwd=work, status=1, CC="no-such-compiler")
    )


def check_contents(wheel, sdist):
    assert "-manylinux" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        files = [Path(each.filename) for each in archive.infolist() if not each.is_dir()]
    files = [file for file in files if not file.parts[0].endswith(".dist-info")]
    assert {file.parts[0] for file in files} == {"aionet", "rbcore", "training"}
    assert {file.suffix for file in files} == {".py", ".pyi", ".pxd", ".so", ".typed"}
    with tarfile.open(sdist) as archive:
        names = archive.getnames()
    assert not [name for name in names if "/tests/" in name or name.endswith((".c", ".so"))]


@contextmanager
def installed(source, work, *, compiler):
    """Yield a new folder, and a function that runs the `aionet` of its own environment there."""
    with tempfile.TemporaryDirectory(dir=work) as name:
        folder = Path(name)
        venv.create(folder / "env", with_pip=True)
        programs = folder / "env/bin"
        path = f"{programs}:{CLEAN['PATH']}" if compiler else str(programs)
        run("pip", "install", "--no-compile", *PINNED, source, cwd=folder, PATH=path)
        assert bool(shutil.which("cc", path=path) or shutil.which("gcc", path=path)) == compiler
        yield folder, partial(run, programs / "aionet", cwd=folder, PATH=path)


def check_types(folder):
    (folder / "program.py").write_text(USER_PROGRAM)
    mypy = (sys.executable, "-m", "mypy", "--python-executable", folder / "env/bin/python")
    found, _ = run(*mypy, "program.py", cwd=folder, status=1)
    assert [line.split(":")[1] for line in found.splitlines() if "error:" in line] == [*"234"]


def train(aionet, *arguments, status=0):
    result = result_line(aionet("train", *arguments, status=status)[0])
    print(f"  {arguments[0]}: {result}", flush=True)
    return result


def check_recipes(folder, aionet):
    _, advice = aionet("train", "atari", status=2)
    assert "pip install 'ale-py" in advice

    (folder / "training.py").write_text("raise SystemExit('the wrong training was imported')\n")
    assert train(aionet, "cartpole")["eval_return"] >= 475
    assert train(aionet, "grpo")["exact"] >= 0.95


def check_copies(folder, aionet):
    aionet("new", "cartpole", "mine.py")
    copied = changed = (folder / "mine.py").read_text()
    for old, new in CHANGES.items():
        assert old in changed
        changed = changed.replace(old, new)
    for text in copied, changed:
        (folder / "mine.py").write_text(text)
        assert train(aionet, "mine.py")["eval_return"] >= 475


def main():
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        clone = work / "clone"
        run("git", "clone", "--quiet", ROOT, clone, cwd=work)
        run("make", "wheel", f"PYTHON={sys.executable}", cwd=clone)
        (sdist,), (wheel,) = clone.glob("dist/*.tar.gz"), clone.glob("dist/*.whl")
        check_contents(wheel, sdist)
        check_missing_compiler(sdist, work)

        for source in wheel, sdist, f"git+{clone.as_uri()}":
            print(source, flush=True)
            with installed(source, work, compiler=source != wheel) as (folder, aionet):
                check_types(folder)
                check_recipes(folder, aionet)
                # All three hold the same code, so the long runs need only one of them.
                if source == wheel:
                    assert train(aionet, "sac")["eval_return"] >= -200
                    check_copies(folder, aionet)
                else:
                    assert train(aionet, "sac", *SHORT_SAC, status=1)["updates"] >= 200


if __name__ == "__main__":
    main()
