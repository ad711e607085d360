"""Long runs count the steps to a score, and short ones on an idle machine time those steps."""

import argparse
import csv
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.harness.command import positive
from bench.harness.process import PEERS, ROOT
from bench.harness.report import markdown
from bench.learning import train

SCORE, GOAL, BUDGET = 3000, 3500, 50_000
TARGET = 2 / 3  # of the peer's time

Curve = list[tuple[int, float]]  # steps, and a return or the seconds so far


class Pace(NamedTuple):
    steps: int
    seconds: float  # to those steps, which include the warm-up
    each: float  # for a step after them

    def seconds_to(self, steps: float) -> float:
        return self.seconds + (steps - self.steps) * self.each


def pace(curve: Curve) -> Pace:
    (steps, seconds), (later_steps, later_seconds) = curve[:2]
    return Pace(steps, seconds, (later_seconds - seconds) / (later_steps - steps))


def steps_to(score: float, curve: Curve) -> float:
    return next((steps for steps, value in curve if value >= score), math.inf)


def read_curve(folder: Path) -> Curve:
    path = folder / "lc.csv"
    rows = csv.DictReader(path.read_text().split("\n")[:-1] if path.exists() else [])
    return [(int(float(row["replay_EnvSteps"])), float(row["replay_EvalReturn"])) for row in rows]


def our_command(folder: Path, seed: int) -> list[str]:
    settings = ["env=HalfCheetah-v5", f"goal={GOAL}", f"max_env_steps={BUDGET}", f"seed={seed}"]
    return train("sac", "--run-dir", str(folder), *(f"--set={each}" for each in settings))


def peer_lines(*arguments: str) -> list[dict[str, float]]:
    command = [str(ROOT / PEERS / "bin/python"), "-m", "bench.sac.sb3", *arguments]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def our_returns(folder: Path, seed: int) -> Curve:
    run = folder / f"sac-{seed}"
    if not run.exists():
        subprocess.run(our_command(run, seed), stdout=sys.stderr, check=False)
    return read_curve(run)


def peer_returns(folder: Path, seed: int) -> Curve:
    path = folder / f"sb3-{seed}.json"
    if not path.exists():
        path.write_text(json.dumps(peer_lines(f"--seed={seed}", f"--goal={SCORE}")))
    return [(line["steps"], line["return"]) for line in json.loads(path.read_text())]


def our_pace() -> Pace:
    """Time the whole command, with its start, evaluations and checkpoints."""
    times: Curve = []
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        with subprocess.Popen(our_command(Path(folder), 0), stdout=sys.stderr) as process:
            try:
                while len(times) < 2:
                    if process.poll() is not None:
                        sys.exit("aionet train ended before its second evaluation.")
                    time.sleep(0.05)
                    if new := read_curve(Path(folder))[len(times) :]:
                        times.append((new[0][0], time.monotonic() - began))
            finally:
                process.kill()
    return pace(times)


def peer_pace(threads: int) -> Pace:
    """Time only `learn`, without its start or any evaluation."""
    lines = peer_lines("--steps=11000", f"--threads={threads}")
    return pace([(int(line["steps"]), line["seconds"]) for line in lines])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.sac", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="keeps the long runs; those found there are not run again")
    add("--seeds", type=positive(int), default=3, help="ours (default: 3)")
    add("--peer-seeds", type=positive(int), default=1, help="the peer's (default: 1)")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    ours = [our_returns(options.folder, seed) for seed in range(options.seeds)]
    theirs = [peer_returns(options.folder, seed) for seed in range(options.peer_seeds)]
    rows, seconds = [["", f"Steps to {SCORE:,}", "ms a step", f"Seconds to {SCORE:,}"]], []
    for name, curves, measured in [
        ("sac", ours, our_pace()),
        ("SB3, one thread", theirs, peer_pace(1)),
        ("SB3, two threads", theirs, peer_pace(2)),
    ]:
        steps = [steps_to(SCORE, curve) for curve in curves]
        seconds.append(measured.seconds_to(median(steps)))
        rows.append([name, str(steps), f"{1000 * measured.each:.1f}", f"{seconds[-1]:.0f}"])
    to_goal, ratio = [steps_to(GOAL, curve) for curve in ours], seconds[0] / min(seconds[1:])
    print(markdown(rows))
    print(f"\nSteps to {GOAL:,}: {to_goal}. Time against SB3's best: {ratio:.2f}.")
    return 0 if median(to_goal) <= BUDGET and ratio <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
