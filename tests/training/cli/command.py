"""Runs the installed `aionet` command, as a user does."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.waiting import PATIENCE, wait_until

AIONET = str(Path(sys.executable).with_name("aionet"))
ROOT = Path(__file__).parents[3]


def sets(**settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


ENDLESS = ["train", "cartpole", "--run-dir", "run", *sets(goal=1000, max_env_steps=10**9)]


def environment(**variables):
    """Lets the command import the tests' environments, after any PYTHONPATH that is given."""
    inherited = {key: value for key, value in os.environ.items() if key != "AIONET_TOKEN"}
    path = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(ROOT)]))
    return {**inherited, **variables, "PYTHONPATH": path}


def aionet(*arguments, cwd, **variables):
    command = [AIONET, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=170
    )


def result_line(stdout):
    return json.loads(stdout.splitlines()[-1])


@contextlib.contextmanager
def started(*arguments, cwd, **variables):
    """Start the command in a process group of its own, as a shell would."""
    with psutil.Popen(
        [AIONET, *map(str, arguments)],
        cwd=cwd,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def line_with(text, process):
    """Read the command's standard error up to the next line that holds `text`."""
    passed = []
    for line in process.stderr:
        if text in line:
            return line
        passed.append(line)
    raise AssertionError(f"no line holds {text!r}: {''.join(passed)}")


def interrupt(process, number=signal.SIGINT):
    """Signal the whole group, as a terminal does, and check how the command ends."""
    children = process.children()
    os.killpg(process.pid, number)
    assert process.wait(PATIENCE) == 128 + number
    wait_until(lambda: all(map(has_ended, children)))
    assert "Traceback" not in process.stderr.read()


def assert_one_line(run, status, *words):
    assert run.returncode == status, run.stderr
    assert run.stdout == ""
    [line] = run.stderr.splitlines()
    for word in words:
        assert word in line


def assert_refused(run, *words):
    assert_one_line(run, 2, *words)


def actors_of(process):
    """Wait for both actors, and return them by name."""

    def both():
        found = {child.cmdline()[-1]: child for child in process.children() if child.cmdline()}
        return found if found.keys() == {"actor-0", "actor-1"} else None

    return wait_until(both)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def epochs_in(run_dir):
    curve = run_dir / "lc.csv"
    return curve.read_text().count("\n") - 1 if curve.exists() else 0


def snippets(page):
    """The blocks of a page of the manual that need a test of their own."""
    text = (ROOT / "docs" / page).read_text()
    return [block.partition("```")[0] for block in text.split("```python notest\n")[1:]]
