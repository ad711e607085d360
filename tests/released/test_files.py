"""What a release has just written opens in the working tree, and goes on as it would have."""

import csv
import json
import re
import tomllib
from pathlib import Path

import pytest

from tests.released.processes import aionet, program, result_of, started
from tools.releases import WORKING_TREE as NEW


def curve(run_dir):
    with Path(run_dir, "lc.csv").open() as file:
        return list(csv.DictReader(file))


def settings(run_dir):
    return tomllib.loads(Path(run_dir, "config.toml").read_text())


async def test_a_buffer_snapshot_gives_the_same_next_batches(old):
    expected = await result_of(program(old, "buffers", "write"))
    restored = await result_of(program(NEW, "buffers", "read"))
    assert len(expected) == 24
    for name, future in expected.items():
        assert restored[name] == future, name


async def test_a_resumed_run_ends_bit_for_bit_like_an_unbroken_one(old):
    unbroken, _ = await result_of(program(old, "runner", "unbroken:4", "run:2"))
    (resumed,) = await result_of(program(NEW, "runner", "run:4"))
    assert (unbroken.pop("steps taken here"), resumed.pop("steps taken here")) == (20, 10)
    assert resumed == unbroken
    assert curve("run") == curve("unbroken")
    assert settings("run") == settings("unbroken")
    failures = map(json.loads, Path("run/errors.jsonl").read_text().splitlines())
    assert [each["epoch"] for each in failures] == [1, 3]

    report = await result_of(aionet(NEW, "report", "unbroken"))
    assert (report["epochs"], report["failures"]) == (4, 2)
    assert report["best_value"] == unbroken["best_value"]


async def resume(recipe, status=0, **changes):
    """Resume `run/` on the working tree, and return the result and what was logged."""
    before, stored = curve("run"), settings("run")
    async with started(aionet(NEW, "train", recipe, "--run-dir=run", "--resume", **changes)) as run:
        result, log = await run.result(status), run.errors
    assert len(curve("run")) > len(before) > 0
    assert curve("run")[: len(before)] == before
    assert settings("run").items() >= (stored | changes).items()
    return result, log


MISSED_GOAL = 1
DQN = {"goal": 1e4, "actors": 1, "warmup_steps": 100, "updates_per_epoch": 8, "eval_episodes": 2}
SMALL = {
    "cartpole": DQN | {"hidden": "[16]", "n_step": 2},
    "atari": DQN | {"capacity": 2000, "batch_size": 4, "max_episode_steps": 20},
}


@pytest.mark.parametrize("recipe", SMALL)
async def test_a_dqn_run_resumes_with_its_buffer(old, recipe):
    train = aionet(old, "train", recipe, "--run-dir=run", max_env_steps=300, **SMALL[recipe])
    first = await result_of(train, MISSED_GOAL)
    if recipe == "cartpole":
        scoring = ("eval", "run", "--episodes=5", "--seed=1")
        scores = await result_of(aionet(NEW, *scoring))
        assert scores.items() >= (await result_of(aionet(old, *scoring))).items()

    later, log = await resume(recipe, MISSED_GOAL, max_env_steps=first["env_steps"] + 300)
    assert later["updates"] > first["updates"] > 0
    assert later["env_steps"] >= first["env_steps"] + 300
    assert later["rows_inserted"] <= later["env_steps"] - 300
    # A snapshot that does not open is only a warning, and then the buffer starts empty.
    assert int(re.search(r"Restored .* ([\d,]+) steps", log)[1].replace(",", "")) >= 300


async def test_a_go_run_resumes_with_its_games(old):
    small = {"workers": 1, "parallel_games": 8, "simulations": 2, "moves_per_iter": 200}
    small |= {"batches": 4, "batch_size": 32, "channels": 8, "eval_games": 8, "goal": "none"}
    await result_of(aionet(old, "train", "go", "--run-dir=run", iterations=2, **small))
    result, _ = await resume("go", iterations=3)
    assert (result["iterations"], result["updates"]) == (3, 12)
    *_, before, after = (float(row["games_Positions"]) for row in curve("run"))
    assert after > before + 200


async def test_a_clicks_run_resumes_and_scores_as_the_release_would(old, tmp_path):
    for day in range(1, 5):
        folder = tmp_path / f"logs/2026010{day}"
        folder.mkdir(parents=True)
        lines = [f"1 {int(n % 5 < 2)} 1 {n % 5} 2 {n % 3} {day}\n" for n in range(200)]
        (folder / "part-0").write_text("".join(lines))
        (folder / "to.hadoop.done").touch()
    logs = {"data_path": "logs/%Y%m%d", "slots": '["click", "a", "b"]', "buckets": 64}
    logs |= {"begin_time": "20260101", "time_window_min": 1440}
    await result_of(aionet(old, "train", "clicks", "--run-dir=run", windows=2, **logs))
    whole = await result_of(aionet(old, "train", "clicks", "--run-dir=whole", windows=4, **logs))

    result, _ = await resume("clicks", windows=4)
    assert result["rows_scored"] == 600
    for key in ("auc", "log_loss", "windows", "updates"):
        assert result[key] == pytest.approx(whole[key], rel=1e-6)


@pytest.mark.parametrize("recipe", ["cartpole", "go", "clicks"])
async def test_a_settings_file_keeps_its_meaning(old, recipe):
    async with started(aionet(old, "config", recipe)) as printing:
        Path("mine.toml").write_text(written := await printing.output())
    async with started(aionet(NEW, "config", "mine.toml")) as printing:
        assert tomllib.loads(await printing.output()).items() >= tomllib.loads(written).items()
