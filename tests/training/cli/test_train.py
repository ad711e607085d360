"""Whole runs: how they end, and what they leave."""

import csv
import os
import signal
import subprocess
from statistics import fmean

import gymnasium
import pytest
import torch

import rbcore
import training
from tests.training.cli.command import (
    AIONET,
    ENDLESS,
    actors_of,
    aionet,
    assert_refused,
    environment,
    epochs_in,
    has_ended,
    interrupt,
    line_with,
    result_line,
    sets,
    snippets,
    started,
)
from tests.waiting import PATIENCE, wait_until

STUCK = sets(env="tests.pipeline.envs:Stuck-v0")


def curve(run_dir, column):
    with (run_dir / "lc.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    """A default run, in a folder with an earlier run and a user's own modules of our names."""
    folder = tmp_path_factory.mktemp("solved")
    for name in ("aionet", "rbcore", "training"):
        (folder / f"{name}.py").write_text("raise SystemExit('shadowed')")
    (folder / "runs" / "cartpole-1").mkdir(parents=True)
    run = aionet("train", "cartpole", cwd=folder)
    assert run.returncode == 0, run.stderr
    return folder / "runs" / "cartpole-2", run


def test_the_defaults_solve_cartpole_in_a_fresh_folder(solved):
    run_dir, run = solved
    result = result_line(run.stdout)
    assert result["eval_return"] >= result["goal"] == 475
    assert result["run_dir"] == "runs/cartpole-2"
    assert result["env_steps"] == result["rows_inserted"] == curve(run_dir, "replay_EnvSteps")[-1]
    assert result["eval_return"] == curve(run_dir, "replay_EvalReturn")[-1]
    assert curve(run_dir, "replay_EvalEpisodes")[-1] == 100
    assert result["seconds"] > 0
    assert "steps " in run.stderr
    assert "warning" not in run.stderr


def test_the_manuals_program_plays_the_policy(solved):
    (code,) = snippets("howto/train-a-recipe.md")
    exec(code.replace("runs/cartpole-1", str(solved[0])), names := {})
    assert names["steps"] > 50  # Random play lasts about 20.


def test_load_policy_balances_the_pole(solved):
    policy = training.load_policy(solved[0])
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    for seed in range(20):
        obs, _ = env.reset(seed=seed)
        ended = ()
        while not any(ended):
            obs, _, *ended, _ = env.step(policy(obs))
    assert fmean(env.return_queue) > 400


def test_eval_scores_the_best_policy(solved):
    run = aionet("eval", ".", "--episodes", 30, cwd=solved[0])
    result = result_line(run.stdout)
    assert (run.returncode, result["episodes"]) == (0, 30)
    assert 400 < result["eval_return"] <= 500


def test_a_runs_folder_is_refused_without_resume(solved):
    assert_refused(aionet("train", "cartpole", "--run-dir", ".", cwd=solved[0]), "esume")


def test_resuming_a_solved_run_trains_no_further(solved):
    run_dir, first = solved
    epochs = epochs_in(run_dir)
    again = aionet("train", "cartpole", "--run-dir", ".", "--resume", cwd=run_dir)
    assert (again.returncode, epochs_in(run_dir)) == (0, epochs)
    assert result_line(again.stdout)["eval_return"] == result_line(first.stdout)["eval_return"]


@pytest.mark.long
def test_ctrl_c_leaves_a_checkpoint_that_resumes_until_the_budget_is_spent(tmp_path):
    run_dir = tmp_path / "run"
    with started(*ENDLESS, cwd=tmp_path) as process:
        wait_until(lambda: epochs_in(run_dir) >= 2)
        for actor in actors_of(process).values():
            assert not any("libtorch" in region.path for region in actor.memory_maps())
        interrupt(process)
    assert training.load_policy(run_dir)([0, 0, 0, 0]) in (0, 1)

    before = curve(run_dir, "replay_EnvSteps")
    kept = rbcore.load(run_dir / "replay.snapshot")
    assert len(kept) >= before[-1]
    updates = torch.load(run_dir / "checkpoint_last.pth", weights_only=True)["progress"]["steps"]
    budget = before[-1] + 3000
    changes = sets(max_env_steps=budget, learning_rate=0.001, steps_per_update=16)
    run = aionet("train", "cartpole", "--run-dir", "run", "--resume", *changes, cwd=tmp_path)
    result = result_line(run.stdout)
    assert (run.returncode, result["goal"], result["goal_reached"]) == (1, 1000, False)
    assert budget <= result["env_steps"] < budget + 500
    assert "empty replay buffer" not in run.stderr
    assert f"Restored the replay buffer, with {len(kept):,} steps" in run.stderr
    later = rbcore.load(run_dir / "replay.snapshot")
    assert len(later) >= len(kept) + result["rows_inserted"]
    assert result["env_steps"] == before[-1] + result["rows_inserted"]
    # Halving the ratio leaves neither side a debt to work off.
    assert (result["updates"] - updates) * 16 == pytest.approx(result["rows_inserted"], abs=700)
    assert curve(run_dir, "replay_EnvSteps")[: len(before)] == before
    assert curve(run_dir, "lr")[-1] == 0.001
    returns = curve(run_dir, "replay_EvalReturn")
    best = torch.load(run_dir / "checkpoint_best.pth", weights_only=True)
    assert best["epoch"] == returns.index(max(returns)) + 1


@pytest.mark.long
def test_progress_shows_within_a_long_epoch(tmp_path):
    endless = sets(updates_per_epoch=10**9, max_env_steps=10**9)
    with started(*ENDLESS, *endless, cwd=tmp_path) as run:
        assert line_with("/1,000,000,000", run).startswith("steps ")
        assert not epochs_in(tmp_path / "run")


def test_sigterm_suspends_within_an_epoch_and_the_run_resumes(tmp_path):
    last = tmp_path / "run/checkpoint_last.pth"
    with started(*ENDLESS, *sets(updates_per_epoch=10**9), cwd=tmp_path) as process:
        line_with("/1,000,000,000", process)
        interrupt(process, signal.SIGTERM)
    saved = torch.load(last, weights_only=True)
    assert (saved["format"], saved["epoch"]) == (2, 0)
    assert saved["progress"]["steps"] > 0
    assert_refused(aionet(*ENDLESS, cwd=tmp_path), "esume")
    budget = sets(max_env_steps=len(rbcore.load(tmp_path / "run/replay.snapshot")) + 2000)
    run = aionet("train", "cartpole", "--run-dir", "run", "--resume", *budget, cwd=tmp_path)
    assert result_line(run.stdout)["updates"] > saved["progress"]["steps"]
    assert epochs_in(tmp_path / "run") == 1


@pytest.mark.long
def test_a_killed_run_leaves_a_buffer_and_damage_to_it_is_reported(tmp_path):
    snapshot = tmp_path / "run" / "replay.snapshot"
    with started(*ENDLESS, *sets(snapshot_interval=0.05), cwd=tmp_path):
        wait_until(lambda: snapshot.exists() and epochs_in(snapshot.parent))
    assert len(rbcore.load(snapshot)) >= 512
    snapshot.write_bytes(snapshot.read_bytes()[:-100])
    changes = sets(max_env_steps=curve(snapshot.parent, "replay_EnvSteps")[-1] + 1500)
    run = aionet("train", "cartpole", "--run-dir", "run", "--resume", *changes, cwd=tmp_path)
    assert "warning: the replay buffer is not restored" in run.stderr
    assert "with an empty replay buffer" in run.stderr
    assert result_line(run.stdout)["rows_inserted"] >= 512


@pytest.mark.parametrize(
    ("library", "number"),
    [("numpy", signal.SIGINT), ("libtorch", signal.SIGINT), ("libtorch", signal.SIGTERM)],
)
def test_a_signal_during_the_imports_ends_everything(tmp_path, library, number):
    with started(*ENDLESS, cwd=tmp_path) as process:
        wait_until(lambda: any(library in region.path for region in process.memory_maps()))
        interrupt(process, number)


@pytest.mark.usefixtures("default_sighup")
def test_a_run_whose_terminal_closes_saves_its_buffer(tmp_path):
    terminal, tty = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), tty)
    command = [AIONET, *ENDLESS, *sets(snapshot_interval=0)]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(TERM="xterm"), **streams) as run:
        try:
            os.close(tty)
            while not epochs_in(tmp_path / "run"):
                os.read(terminal, 1 << 16)
            os.close(terminal)
            run.send_signal(signal.SIGHUP)
            assert run.wait(PATIENCE) == 129
        finally:
            run.kill()
    assert len(rbcore.load(tmp_path / "run/replay.snapshot")) > 0


def test_a_killed_actor_is_replaced_until_none_has_a_restart_left(tmp_path):
    run_dir = tmp_path / "run"

    def kill(name):
        def find():
            return [child for child in process.children() if child.cmdline()[-1:] == [name]]

        wait_until(find)[0].kill()
        return line_with(f"{name} died", process)

    with started(*ENDLESS, cwd=tmp_path) as process:
        wait_until(lambda: epochs_in(run_dir) >= 1)
        assert ["replaced" in kill("actor-1") for _ in range(4)] == [True, True, True, False]
        assert "replaced" in kill("actor-0")
        epochs = epochs_in(run_dir)
        wait_until(lambda: epochs_in(run_dir) >= epochs + 3)
        assert "none of actor-0, actor-1 is left" in [kill("actor-0") for _ in range(3)][-1]
        assert process.wait(PATIENCE) == 1
        assert "Traceback" not in process.stderr.read()


@pytest.mark.long
def test_ctrl_c_saves_the_buffer_and_ends_a_learner_that_is_stuck_in_an_evaluation(tmp_path):
    with started(*ENDLESS, *STUCK, cwd=tmp_path, STUCK_IN="learner") as process:
        wait_until((tmp_path / f"stuck-{process.pid}").exists)
        interrupt(process)
    assert len(rbcore.load(tmp_path / "run" / "replay.snapshot")) >= 512


def test_even_stuck_actors_end_when_the_learner_is_killed(tmp_path):
    with started(*ENDLESS, *STUCK, cwd=tmp_path, STUCK_IN="actor") as process:
        actors = actors_of(process).values()
        wait_until(lambda: all((tmp_path / f"stuck-{actor.pid}").exists() for actor in actors))
        process.kill()
        wait_until(lambda: all(map(has_ended, actors)))
