"""The command that times whole training runs, on stand-ins for the long ones."""

import sys

import pytest

from bench.learning import TASKS, Task, at_least, main

SCORES_ITS_SEED = """
import json, os, sys
assert not os.listdir()
open("leftover", "w").close()
print("progress")
print(json.dumps({"score": int(sys.argv[-1])}))
"""


def task(script, goal=0, seeds=3):
    return Task([sys.executable, "-c", script], "a goal", at_least(goal, "score"), seeds)


def cells(capsys):
    output = capsys.readouterr()
    return [cell.strip() for cell in output.out.splitlines()[-1].split("|")[1:-1]], output.err


@pytest.mark.parametrize(("goal", "status", "reached"), [(0, 0, "3 of 3"), (1, 1, "2 of 3")])
def test_each_seed_runs_in_an_empty_folder_and_is_judged(goal, status, reached, capsys):
    assert main({"toy": task(SCORES_ITS_SEED, goal)}, []) == status
    assert cells(capsys)[0][:4] == ["toy", "a goal", reached, "1 (0 to 2)"]


def test_only_the_named_tasks_and_seeds_run(capsys):
    tasks = {"toy": task(SCORES_ITS_SEED), "broken": task("1 / 0")}
    assert main(tasks, ["toy", "--seeds", "1"]) == 0
    assert cells(capsys)[0][2:4] == ["1 of 1", "0"]


def test_run_without_a_result_fails_and_shows_its_last_output(capsys):
    assert main({"broken": task("1 / 0", seeds=None)}, ["--seeds", "5"]) == 1
    row, errors = cells(capsys)
    assert row[2:] == ["0 of 1, 1 failed", "", ""]
    assert "ZeroDivisionError" in errors


def test_good_result_does_not_excuse_a_failing_exit():
    assert main({"toy": task(SCORES_ITS_SEED + "sys.exit(1)", seeds=1)}, []) == 1


@pytest.mark.parametrize(
    ("argv", "message"),
    [(["pong"], "no task 'pong'; there are: cartpole"), (["--seeds", "0"], "must be above zero")],
)
def test_wrong_usage_is_refused(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(TASKS, argv)
    assert message in capsys.readouterr().err


FORCES = "Validation force RMSE: {} meV/Å\nPredicting zero force: 100.000 meV/Å\n"


@pytest.mark.parametrize(
    ("name", "output", "expected"),
    [
        ("lennard-jones", FORCES.format(4.2), (4.2, True)),
        ("lennard-jones", FORCES.format(21), (21, False)),
    ],
)
def test_what_an_example_prints_is_judged_against_its_goal(name, output, expected):
    assert TASKS[name].read(output) == expected
