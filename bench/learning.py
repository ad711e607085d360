"""`python -m bench.learning`: whether the recipes and examples learn, and how long they take."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from time import monotonic
from typing import NamedTuple

from bench.harness.command import positive
from bench.harness.process import ROOT
from bench.harness.report import markdown
from bench.harness.units import TIME

TIMEOUT = 900  # for one run

# From standard output: the result, and whether it reaches the goal.
Reader = Callable[[str], tuple[float, bool]]


class Task(NamedTuple):
    command: Sequence[str]
    goal: str
    read: Reader
    seeds: int | None  # how many by default; `None` if the command takes no seed


class Run(NamedTuple):
    result: float
    reached: bool
    seconds: float


def train(*arguments: str) -> list[str]:
    return [str(Path(sys.executable).with_name("aionet")), "train", *arguments]


def example(name: str) -> list[str]:
    return [sys.executable, str(ROOT / "examples" / f"{name}.py")]


def at_least(goal: float, key: str) -> Reader:
    def read(output: str) -> tuple[float, bool]:
        result = float(json.loads(output.splitlines()[-1])[key])
        return result, result >= goal

    return read


def read_forces(output: str) -> tuple[float, bool]:
    error, of_zero = map(float, re.findall(r"(?:force RMSE|zero force): (\S+)", output))
    return error, error < of_zero / 5


def dqn(env: str, goal: int, seeds: int) -> Task:
    command = train("cartpole", "--set", f"env={env}")
    return Task(command, f"return {goal}", at_least(goal, "eval_return"), seeds)


TASKS = {
    "cartpole": dqn("CartPole-v1", 475, seeds=10),
    "acrobot": dqn("Acrobot-v1", -100, seeds=3),
    "mountaincar": dqn("MountainCar-v0", -110, seeds=3),
    "pendulum": Task(train("sac"), "return -200", at_least(-200, "eval_return"), 5),
    "grpo": Task(train("grpo"), "0.95 exact", at_least(0.95, "exact"), 5),
    "go": Task(train("go"), "win rate 0.95", at_least(0.95, "win_rate"), 3),
    "clicks": Task(train("clicks"), "AUC 0.68", at_least(0.68, "auc"), 1),
    "async-ppo": Task(example("async_ppo"), "return 475", at_least(475, "eval_return"), 3),
    "lennard-jones": Task(
        example("lennard_jones"), "force RMSE, meV/Å, a fifth of zero force's", read_forces, None
    ),
}


def run(command: Sequence[str], read: Reader) -> Run | None:
    """Time the command from start to exit. If it gives no result, show why and return `None`."""
    with tempfile.TemporaryDirectory() as folder:
        began = monotonic()
        try:
            ended = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            print(error, file=sys.stderr)
            return None
        seconds = monotonic() - began
    try:
        result, reached = read(ended.stdout)
    except (LookupError, TypeError, ValueError):
        print(
            f"No result; exit status {ended.returncode}.\n{ended.stderr[-2000:]}", file=sys.stderr
        )
        return None
    return Run(result, reached and ended.returncode == 0, seconds)


def measure(name: str, task: Task, seeds: int | None) -> list[Run | None]:
    endings = [["--seed", str(n)] for n in range(seeds or task.seeds)] if task.seeds else [[]]
    runs = []
    for ending in endings:
        print(name, *ending, file=sys.stderr, flush=True)
        runs.append(run([*task.command, *ending], task.read))
    return runs


def summary(values: Sequence[float], show: Callable[[float], str]) -> str:
    if len(values) < 2:
        return "".join(map(show, values))
    return f"{show(median(values))} ({show(min(values))} to {show(max(values))})"


def main(tasks: Mapping[str, Task], argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.learning",
        description="Run the recipes and examples one after another, in temporary folders.",
        epilog="Exit status: 0 every run reached its goal, 1 one did not, 2 wrong usage.",
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="TASK", help=f"any of {', '.join(tasks)} (default: all)")
    add("--seeds", type=positive(int), metavar="N", help="seeds 0 to N-1 (default: the task's own)")
    options = parser.parse_intermixed_args(argv)
    if unknown := [name for name in options.names if name not in tasks]:
        parser.error(f"there is no task {unknown[0]!r}; there are: {', '.join(tasks)}")
    rows, passed = [["Task", "Goal", "Reached", "Result", "Time"]], True
    for name in options.names or tasks:
        runs = measure(name, tasks[name], options.seeds)
        ended = [each for each in runs if each]
        reached, failed = sum(each.reached for each in ended), len(runs) - len(ended)
        passed &= reached == len(runs)
        rows.append(
            [
                name,
                tasks[name].goal,
                f"{reached} of {len(runs)}" + (f", {failed} failed" if failed else ""),
                summary([each.result for each in ended], "{:.4g}".format),
                summary([each.seconds for each in ended], TIME.show),
            ]
        )
    print(markdown(rows))
    return 0 if passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main(TASKS))
    except KeyboardInterrupt:
        sys.exit(130)
