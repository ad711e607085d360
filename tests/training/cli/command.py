"""Runs the installed `aionet` command, as a user does."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

AIONET = str(Path(sys.executable).with_name("aionet"))
ROOT = Path(__file__).parents[3]


def sets(**settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def environment(**variables):
    """Lets the command import the tests' environments."""
    return {**os.environ, "PYTHONPATH": str(ROOT), **variables}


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


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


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
