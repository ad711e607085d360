import asyncio
import contextlib
import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

import training
from tests.training.sources.selfplay.marked_games import (
    SIZE,
    games,
    loader_for,
    logged,
    marks,
    one_pass,
    write,
)
from tests.waiting import PATIENCE, until
from training.sources.selfplay import DataError, SelfPlayLoader, _batches, read_games


@pytest.fixture
def folder(tmp_path):
    """Iteration i holds games of mark i."""
    (path := tmp_path / "games").mkdir()
    for iteration in range(5):
        write(path, iteration, iteration)
    return path


def as_bytes(batches):
    return [{key: array.tobytes() for key, array in batch.items()} for batch in batches]


async def test_the_window_holds_the_last_iterations_of_every_node(folder):
    write(folder, 1, 5, node=12)
    async with loader_for(folder, max_iters=2) as loader:
        seen = [marks(await one_pass(loader)) for _ in range(4)]
    assert seen == [{0}, {0, 1, 5}, {1, 5, 2}, {2, 3}]


async def test_a_pass_has_as_many_rows_as_an_iteration_has_moves(folder):
    async with loader_for(folder, batches=None, batch_size=4, moves_per_iter=22) as loader:
        batches = await one_pass(loader)
    assert len(batches) == len(loader) == 5
    assert batches[0]["planes"].shape == (4, 18, SIZE, SIZE)
    assert batches[0]["policy"].shape == (4, SIZE * SIZE + 1)
    assert batches[0]["value"].tolist() == [1, 1, 1, 1]


async def test_the_seed_alone_decides_the_batches(folder):
    async def run(**options):
        async with loader_for(folder, batches=20, **options) as loader:
            return as_bytes(await one_pass(loader) + await one_pass(loader))

    first = await run(threads=1)
    assert first == await run(threads=5)
    assert first != await run(threads=1, seed=1)
    assert len({batch["policy"] for batch in first}) == 40


async def test_only_exact_names_belong_to_an_iteration(folder):
    for name in ("iter-0-1.sgf.tmp", "xiter-0-1.sgf", "iter-0-1xsgf", "iter-0-a.sgf"):
        (folder / name).write_text(games(5))
    async with loader_for(folder) as loader:
        assert marks(await one_pass(loader)) == {0}


async def test_a_missing_iteration_names_its_files_and_can_be_tried_again(tmp_path):
    async with loader_for(tmp_path) as loader:
        with pytest.raises(FileNotFoundError, match=rf"{tmp_path}/iter-0-<node>\.sgf"):
            await one_pass(loader)
        write(tmp_path, 0, 3)
        assert marks(await one_pass(loader)) == {3}


async def test_leaving_early_frees_the_batches_and_does_not_repeat_the_iteration(
    folder, monkeypatch
):
    made, draw = [], _batches.Draws.batch

    def watched(self, index):
        batch = draw(self, index)
        made.append(weakref.ref(batch["planes"]))
        return batch

    monkeypatch.setattr(_batches.Draws, "batch", watched)
    async with loader_for(folder, max_iters=1, batches=1000) as loader:
        abandoned = aiter(loader)
        await anext(abandoned)
        async for batch in loader:
            assert marks([batch]) == {1}
            break
        assert loader.iteration == 2
        assert await anext(abandoned, None) is None
    del batch
    await asyncio.sleep(0)  # The loop holds what woke this task until the task yields.
    assert 2 < len(made) < 10
    assert [planes() for planes in made] == [None] * len(made)


async def test_clean_up_needs_no_garbage_collector(folder):
    threads, tasks = set(threading.enumerate()), asyncio.all_tasks()
    descriptors = len(os.listdir("/proc/self/fd"))
    ports = {"address": "tcp://127.0.0.1:0", "zmq_address": "tcp://127.0.0.1:0"}
    gc.disable()
    try:
        async with loader_for(folder, batches=1000) as loader, loader_for(folder, **ports):
            held = aiter(loader)
            await anext(held)
        assert set(threading.enumerate()) <= threads
        assert asyncio.all_tasks() == tasks
        assert len(os.listdir("/proc/self/fd")) <= descriptors
    finally:
        gc.enable()


def test_ctrl_c_reaches_the_program_as_itself(tmp_path):
    program = """
import asyncio, signal, sys
from training.sources.selfplay import SelfPlayLoader

async def main():
    options = dict(board_size=5, batch_size=4, address="tcp://127.0.0.1:0")
    waiting = lambda: print("torch" in sys.modules, flush=True)
    async with SelfPlayLoader(sys.argv[1], weights=waiting, **options) as loader:
        async for batch in loader:
            pass

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    asyncio.run(main())
except KeyboardInterrupt:
    sys.exit(42)
"""
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], stdout=subprocess.PIPE) as run:
        try:
            assert run.stdout.readline() == b"False\n"
            run.send_signal(signal.SIGINT)
            assert run.wait(PATIENCE) == 42
        finally:
            run.kill()


async def test_resuming_gives_the_same_batches_and_draws_no_old_one(folder, monkeypatch):
    async with loader_for(folder, max_iters=3) as loader:
        expected = [await one_pass(loader) for _ in range(5)][-1]
    drawn, draw = [], _batches.Draws.batch
    monkeypatch.setattr(
        _batches.Draws, "batch", lambda self, i: drawn.append(self.iteration) or draw(self, i)
    )
    (folder / "iter-1-0.sgf").unlink()  # It has left the window.
    async with loader_for(folder, max_iters=3) as loader:
        await loader.load(folder, 4)
        assert as_bytes(await one_pass(loader)) == as_bytes(expected)
    assert drawn == [4, 4, 4]


async def test_a_failed_load_changes_nothing(folder):
    async with loader_for(folder) as loader:
        await one_pass(loader)
        with pytest.raises(FileNotFoundError, match="iter-5-"):
            await loader.load(folder, 7)
        assert (loader.iteration, loader.positions) == (1, 1)


async def run_epochs(loader, **options):
    seen = []
    trainer = training.Trainer(torch.nn.Linear(1, 1), None, lambda _, b: seen.append(b) or {})
    runner = training.EpochRunner(trainer, {"train": loader}, training.ErrorRecorder([]), **options)
    await runner.run()
    return seen


async def test_a_resumed_runner_lands_on_the_right_iteration(folder, tmp_path):
    async def run(**options):
        async with loader_for(folder, max_iters=3) as loader:
            return as_bytes(await run_epochs(loader, **options))

    first = await run(epochs=3, run_dir=tmp_path / "run")
    rest = await run(epochs=5, run_dir=tmp_path / "run", resume=True)
    assert first + rest == await run(epochs=5)


async def test_a_new_runner_goes_on_from_a_loaded_iteration(folder):
    async with loader_for(folder, max_iters=1) as loader:
        await loader.load(folder, 3)
        assert marks(await run_epochs(loader, epochs=2)) == {3, 4}


async def test_bad_games_are_skipped_with_a_counted_warning(tmp_path, caplog):
    bad = "(;SZ[5];B[aa];W[aa])(;SZ[9];B[aa])(;SZ[5];B[hh])"
    (tmp_path / "iter-0-0.sgf").write_text(bad + games(4))
    (tmp_path / "iter-0-1.sgf").write_text("not a record")
    async with loader_for(tmp_path) as loader:
        assert marks(await one_pass(loader)) == {4}
    (warning,) = logged(caplog, "games skipped")
    assert warning["count"] == loader.skipped_games == 4
    assert "iter-0-0.sgf: game 1, move 2" in warning["causes"]


async def test_a_file_cut_off_at_any_byte_gives_only_its_whole_games(tmp_path):
    torn = "(;GM[1]SZ[5]RE[1];B[bb]P[16:3];W[cc])"
    for length in range(len(torn)):
        (tmp_path / "iter-0-0.sgf").write_text(games(0) + torn[:length])
        (tmp_path / "iter-0-1.sgf").write_text(torn[:length])
        async with loader_for(tmp_path) as loader:
            await loader.load(tmp_path, 1)
        assert loader.positions == 1, torn[:length]


@pytest.mark.parametrize("text", ["(;SZ[9];B[aa])", "(;SZ[5])", ""])
async def test_an_iteration_without_a_usable_game_fails(tmp_path, text):
    (tmp_path / "iter-0-0.sgf").write_text(text)
    async with loader_for(tmp_path) as loader:
        with pytest.raises(DataError, match=r"no 5x5 game .*iter-0-0\.sgf") as caught:
            await one_pass(loader)
    assert caught.value.path == str(tmp_path / "iter-0-0.sgf")


async def test_a_game_without_a_result_trains_the_policy_only(tmp_path):
    (tmp_path / "iter-0-0.sgf").write_text(games(5) + games(6, result=""))
    async with loader_for(tmp_path) as loader:
        batch, *_ = await one_pass(loader)
    assert marks([batch]) == {5, 6}
    np.testing.assert_array_equal(batch["value_weight"], 1 - batch["policy"][:, -1])


async def test_the_loop_runs_while_a_file_is_read(tmp_path):
    def open_once_it_is_read():
        with contextlib.suppress(OSError):
            return os.open(path, os.O_WRONLY | os.O_NONBLOCK)

    os.mkfifo(path := tmp_path / "iter-0-0.sgf")
    async with loader_for(tmp_path) as loader:
        batches = asyncio.create_task(one_pass(loader))
        with open(await until(open_once_it_is_read), "w") as pipe:
            pipe.write(games(2))
        assert marks(await batches) == {2}


async def test_each_iteration_logs_its_times(folder, caplog):
    caplog.set_level(logging.INFO)
    async with loader_for(folder) as loader:
        await one_pass(loader)
        await anext(aiter(loader))
    loaded, trained = logged(caplog, "iteration loaded"), logged(caplog, "iteration trained")
    assert [(e["iteration"], e["selfplay_seconds"]) for e in loaded] == [(0, 0), (1, 0)]
    assert [(e["batches"], e["training_seconds"] >= 0) for e in trained] == [(3, True), (1, True)]


async def test_records_may_be_folders_files_and_games(tmp_path):
    (tmp_path / "club" / "old").mkdir(parents=True)
    for mark, name in enumerate(["club/a.sgf", "club/old/B.SGF", "b.txt", "c", "club/notes.txt"]):
        (tmp_path / name).write_text(games(mark, 50))
    records = [tmp_path / "club", str(tmp_path / "b.txt"), *read_games(tmp_path / "c")]
    async with SelfPlayLoader.from_records(records, board_size=SIZE, batch_size=64) as loader:
        first, second = await one_pass(loader), await one_pass(loader)
    assert marks(first) == marks(second) == {0, 1, 2, 3}
    assert len(first) == 200 // 64
    assert as_bytes(first) != as_bytes(second)


@pytest.mark.parametrize("name", ["", "absent"])
async def test_records_that_are_not_there_are_named(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=str(tmp_path / name)):
        async with SelfPlayLoader.from_records(tmp_path / name, board_size=SIZE, batch_size=1):
            pass


@pytest.mark.parametrize(
    "wrong",
    [
        {"board_size": 26},
        {"batch_size": 0},
        {"max_iters": 0},
        {"weights": {}},
        {"token": "secret", "zmq_address": "tcp://127.0.0.1:0"},
    ],
)
def test_a_bad_argument_is_named(tmp_path, wrong):
    with pytest.raises(training.SetupError, match=next(iter(wrong))):
        loader_for(tmp_path, **wrong)


def test_a_bad_timeout_is_refused_as_in_the_other_packages(tmp_path):
    with pytest.raises(ValueError, match="timeout must be 0 or more seconds"):
        loader_for(tmp_path, timeout=-1)


async def test_a_pass_outside_the_block_is_refused(folder):
    with pytest.raises(RuntimeError, match="async with"):
        await one_pass(loader_for(folder))
