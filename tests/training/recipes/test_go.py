import asyncio
import csv
import signal
import time

import numpy as np
import pytest
import torch

import aionet
import training
from tests.training.cli.command import epochs_in, has_ended, interrupt, sets, started
from tests.waiting import PATIENCE, wait_until
from training._recipes.go.games import Games
from training._recipes.go.settings import GoSettings
from training.sources.selfplay import SelfPlayWorker, read_games

SMALL = sets(
    parallel_games=8,
    simulations=2,
    moves_per_iter=200,
    batches=4,
    batch_size=32,
    channels=8,
    eval_games=8,
    goal="none",
)
ENDLESS = ("train", "go", "--run-dir", "run", *SMALL, *sets(iterations=100_000))


def workers_of(process, count):
    def all_of_them():
        found = {child.cmdline()[-1]: child for child in process.children() if child.cmdline()}
        return found if found.keys() == {f"worker-{node}" for node in range(count)} else None

    return wait_until(all_of_them)


def column(run_dir, name):
    with (run_dir / "lc.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]


@pytest.fixture
def records(tmp_path):
    """4x4 games whose moves can be learnt: the search favours the lowest free point."""

    def evaluate(planes):
        return np.tile(-np.arange(17.0), (len(planes), 1)), np.zeros(len(planes))

    games = Games(GoSettings(board_size=4, simulations=4), np.random.default_rng(0))
    played = [record.as_sgf(7.5) for _ in range(48) for record in games.advance(evaluate)]
    (tmp_path / "records").mkdir()
    (tmp_path / "records" / "any name.sgf").write_text("".join(played))
    return tmp_path / "records"


@pytest.mark.long
def test_run_goes_on_without_a_killed_worker_and_fails_without_any(tmp_path):
    with started(*ENDLESS, cwd=tmp_path) as process:
        workers = workers_of(process, 2)
        wait_until(lambda: list(tmp_path.glob("run/games/iter-*-0.sgf")))
        workers["worker-0"].kill()
        before = epochs_in(tmp_path / "run")
        wait_until(lambda: epochs_in(tmp_path / "run") >= before + 3)
        workers["worker-1"].kill()
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1
    assert "worker-0 died of signal 9 (Killed); the run goes on with worker-1." in errors
    assert "worker-1 died of signal 9" in errors.splitlines()[-1]
    assert "Traceback" not in errors


def test_killed_learner_takes_its_workers_along_and_resumes(tmp_path, command):
    run_dir = tmp_path / "run"
    with started(*ENDLESS, *sets(workers=1), cwd=tmp_path) as process:
        worker = workers_of(process, 1)["worker-0"]
        wait_until(lambda: epochs_in(run_dir) >= 2)
        process.kill()
        wait_until(lambda: has_ended(worker))
    before = column(run_dir, "games_PolicyLoss")
    last = len(before) + 3
    result = command("train", "go", "--run-dir", run_dir, "--resume", *sets(iterations=last))
    assert (result["iterations"], result["updates"]) == (last, 4 * last)
    assert column(run_dir, "games_PolicyLoss")[: len(before)] == before
    files = [run_dir / f"games/iter-{number}-0.sgf" for number in range(last)]
    played = [sum(len(game.moves) for game in read_games(file)) for file in files]
    assert column(run_dir, "games_Positions")[-1] > sum(played[-3:])  # Older games came back.


@pytest.mark.long
def test_ctrl_c_ends_the_run_and_its_workers(tmp_path):
    with started(*ENDLESS, *sets(workers=1), cwd=tmp_path) as process:
        worker = workers_of(process, 1)["worker-0"]
        wait_until(lambda: epochs_in(tmp_path / "run"))
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, output) == (130, "")
    wait_until(lambda: has_ended(worker))
    assert "Traceback" not in errors


@pytest.mark.long
def test_sigterm_suspends_within_an_iteration_and_the_run_resumes(tmp_path, command):
    run_dir = tmp_path / "run"
    with started(*ENDLESS, *sets(workers=1, batches=300), cwd=tmp_path) as process:
        wait_until(lambda: list(run_dir.glob("games/iter-1-0.sgf")) and epochs_in(run_dir))
        time.sleep(0.3)  # Any moment would do, but this one is likely within the pass.
        interrupt(process, signal.SIGTERM)
    saved = torch.load(run_dir / "checkpoint_last.pth", weights_only=True)
    last = saved["epoch"] + 1
    result = command("train", "go", "--run-dir", run_dir, "--resume", *sets(iterations=last))
    assert (result["iterations"], result["updates"]) == (last, 300 * last)


def test_records_train_offline_at_their_own_size_and_can_be_scored(tmp_path, records, command):
    run_dir, offline = (
        tmp_path / "run",
        sets(records=records, batches=100, iterations=4, channels=16),
    )
    result = command("train", "go", "--run-dir", run_dir, *SMALL, *offline)
    assert (result["board_size"], result["updates"], result["goal_reached"]) == (4, 400, None)
    assert 0 <= result["untrained_win_rate"] <= 1
    losses = column(run_dir, "games_PolicyLoss")
    assert losses[-1] < 0.8 * losses[0]
    assert not (run_dir / "games").exists()

    first, again = (command("eval", run_dir, "--episodes", 30, "--seed", 1) for _ in range(2))
    assert first == again
    assert (first["games"], first["board_size"]) == (30, 4)
    with pytest.raises(training.CheckpointError, match="aionet eval"):
        training.load_policy(run_dir)


def test_run_that_has_reached_its_goal_trains_no_further(tmp_path, records, command):
    train = ("train", "go", "--run-dir", tmp_path / "run", "--resume", *SMALL)
    # With this komi white always wins, so every network wins half of its games.
    easy = sets(records=records, komi=99, goal=0.4)
    for _ in range(2):
        result = command(*train, *easy)
        assert (result["win_rate"], result["goal_reached"], result["iterations"]) == (0.5, True, 1)
    assert "Missed the goal" in command(*train, *sets(goal=0.6, iterations=2), status=1)
    assert torch.load(tmp_path / "run/checkpoint_last.pth", weights_only=True)["epoch"] == 2


def test_time_budget_ends_a_run_whose_iteration_never_fills(tmp_path, command):
    slow = sets(moves_per_iter=10**9, max_seconds=0.2, workers=1)
    line = command("train", "go", "--run-dir", tmp_path / "run", *SMALL, *slow, status=1)
    assert "Raise max_seconds" in line


def test_run_that_is_out_of_time_leaves_a_result_and_a_report(tmp_path, records, command):
    train = ("train", "go", "--run-dir", tmp_path / "run", "--resume")
    command(*train, *SMALL, *sets(records=records, iterations=1))
    (tmp_path / "run/report.html").unlink()
    assert command(*train, *sets(iterations=10**9, max_seconds=0.3))["games"] == 8
    assert (tmp_path / "run/report.html").exists()


@pytest.mark.parametrize("option", ["--tls-cert", "--token-file"])
def test_credentials_that_would_guard_nothing_are_refused(tmp_path, command, credentials, option):
    arguments = ["--run-dir", tmp_path / "run", option, credentials[option]]
    assert option in command("train", "go", *arguments, *sets(records=tmp_path), status=2)


@pytest.mark.long
def test_token_admits_the_runs_own_workers_and_no_other(tmp_path, credentials):
    async def join(port):
        async with SelfPlayWorker(f"tcp://127.0.0.1:{port}", tmp_path / "other", node=0):
            pass

    guarded = ("--token-file", credentials["--token-file"], *sets(workers=1))
    with started(*ENDLESS, *guarded, cwd=tmp_path) as process:
        wait_until(lambda: epochs_in(tmp_path / "run"))
        (port,) = (c.laddr.port for c in process.net_connections() if c.status == "LISTEN")
        with pytest.raises(aionet.Error, match="token"):
            asyncio.run(join(port))


def test_new_run_leaves_the_games_of_another_alone(tmp_path, command):
    (tmp_path / "games").mkdir()
    (tmp_path / "games/iter-0-0.sgf").write_text("(;SZ[5];B[cc])")
    assert "already holds games" in command("train", "go", "--run-dir", tmp_path, status=2)


@pytest.mark.parametrize(
    ("name", "words"), [("missing", "does not exist"), ("", "has no games"), ("a.txt", "a.txt")]
)
def test_unusable_records_get_one_line(tmp_path, command, name, words):
    (tmp_path / "a.txt").write_text("no game")
    given = sets(records=tmp_path / name)
    assert words in command("train", "go", "--run-dir", tmp_path / "run", *given, status=2)
    assert not (tmp_path / "run").exists()
