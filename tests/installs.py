"""Installs the last commit in three ways, each into a clean environment outside the checkout.

It takes some minutes, so `make test-installs` runs it, and `make test` does not.
"""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from tests.training.recipes.test_copies import CHANGES

ROOT = Path(__file__).parents[1]
PINNED = ("--constraint", ROOT / "constraints.txt")
CLEAN = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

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


def check_install(source, work):
    """Install `source`, and return the result of training with it."""
    with tempfile.TemporaryDirectory(dir=work) as name:
        folder = Path(name)
        venv.create(folder / "env", with_pip=True)
        programs = folder / "env/bin"
        run(programs / "pip", "install", *PINNED, source, cwd=folder)

        (folder / "program.py").write_text(USER_PROGRAM)
        mypy = (sys.executable, "-m", "mypy", "--python-executable", programs / "python")
        found, _ = run(*mypy, "program.py", cwd=folder, status=1)
        assert [line.split(":")[1] for line in found.splitlines() if "error:" in line] == [*"234"]

        _, advice = run(programs / "aionet", "train", "atari", cwd=folder, status=2)
        assert "pip install 'ale-py" in advice

        (folder / "training.py").write_text("raise SystemExit('the wrong training was imported')\n")
        output, _ = run(programs / "aionet", "train", "cartpole", cwd=folder)
        result = json.loads(output.splitlines()[-1])
        assert result["eval_return"] >= 475

        run(programs / "aionet", "new", "cartpole", "mine.py", cwd=folder)
        copied = changed = (folder / "mine.py").read_text()
        for old, new in CHANGES.items():
            changed = changed.replace(old, new)
        for text in copied, changed:
            (folder / "mine.py").write_text(text)
            output, _ = run(programs / "aionet", "train", "mine.py", cwd=folder)
            assert json.loads(output.splitlines()[-1])["eval_return"] >= 475
        return result


def main():
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        run("git", "clone", "--quiet", ROOT, "clone", cwd=work)
        # It makes the sdist, and then the wheel from that.
        run(sys.executable, "-m", "build", "--outdir", work, "clone", cwd=work)
        (sdist,), (wheel,) = work.glob("*.tar.gz"), work.glob("*.whl")
        check_missing_compiler(sdist, work)
        sources = {"wheel": wheel, "sdist": sdist, "git URL": f"git+{(work / 'clone').as_uri()}"}
        for kind, source in sources.items():
            result = check_install(source, work)
            print(f"{kind}: CartPole at {result['eval_return']}", flush=True)


if __name__ == "__main__":
    main()
