import contextlib
import errno
import os
import random
import resource
import shutil

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import MultiStepLR
from torch.utils.data import DataLoader, TensorDataset

import training
from tests.training.line import (
    assert_same,
    batches,
    contents,
    load,
    make_runner,
    make_trainer,
    poisoned,
    read_curve,
    read_failures,
    scripted,
    step,
)
from training._folder.checkpoint import read_checkpoint, write_checkpoint
from training._folder.run_folder import check_run_dir


class Noise:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def state_dict(self):
        return self.rng.bit_generator.state

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state


def noisy_runner(folder, *, seed, epochs=5, **options):
    """It draws from all three global generators, and from a registered one."""
    random.seed(seed)
    np.random.seed(seed)
    noise = Noise(seed)

    def noisy(model, batch):
        shift = random.gauss(0, 1) + np.random.normal() + noise.rng.normal()
        return step(model, {"x": batch[0], "y": batch[1] + 0.1 * shift})

    data = TensorDataset(*batches([20])[0].values())
    loaders = {"train": DataLoader(data, 8, shuffle=True), "valid": DataLoader(data, 10)}
    trainer = make_trainer(noisy, seed=seed, schedule=lambda o: MultiStepLR(o, [1, 4]))
    options |= {"best": ("valid", "Loss"), "checkpoint_every": 2, "state": {"noise": noise}}
    return make_runner(trainer, loaders, epochs=epochs, run_dir=folder, resume=True, **options)


def with_sgd(model):
    return training.Trainer(model, torch.optim.SGD(model.parameters()), step)


def assert_same_run(folder, expected):
    assert contents(folder).keys() == contents(expected).keys()
    assert (folder / "lc.csv").read_bytes() == (expected / "lc.csv").read_bytes()
    for path in expected.glob("*.pth"):
        ours, theirs = load(folder / path.name), load(path)
        assert ours["epoch"] == theirs["epoch"]
        assert_same(ours["model_state_dict"], theirs["model_state_dict"])


async def test_raising_epochs_continues_bit_for_bit(tmp_path):
    unbroken = await noisy_runner(tmp_path / "a", seed=0).run()
    await noisy_runner(tmp_path / "b", seed=0, epochs=2).run()
    assert await noisy_runner(tmp_path / "b", seed=1).run() == unbroken
    assert_same_run(tmp_path / "b", tmp_path / "a")


async def test_a_crash_before_any_file_is_replaced_resumes_to_the_same_run(tmp_path, monkeypatch):
    crashes, replace = [], os.replace

    def copy_and_replace(partial, target):
        crashes.append(shutil.copytree(tmp_path / "a", tmp_path / str(len(crashes))))
        return replace(partial, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        await noisy_runner(tmp_path / "a", seed=0, epochs=3).run()
    assert len(crashes) >= 9
    for folder in crashes:
        await noisy_runner(folder, seed=0, epochs=3).run()
        assert_same_run(folder, tmp_path / "a")


async def test_the_best_value_survives_a_resume(tmp_path):
    await scripted([1, 2, 3], run_dir=tmp_path, epochs=2).run()
    result = await scripted([1, 2, 3], run_dir=tmp_path, resume=True).run()
    assert result.best_epoch == load(tmp_path / "checkpoint_best.pth")["epoch"] == 1
    assert [row["epoch"] for row in read_curve(tmp_path)] == ["1", "2", "3"]


async def test_resuming_a_finished_run_takes_no_step_and_mends_torn_lines(tmp_path):
    finished = await make_runner(run_dir=tmp_path).run()
    curve = (tmp_path / "lc.csv").read_bytes()
    (tmp_path / "lc.csv").write_bytes(curve[:-9])
    (tmp_path / "errors.jsonl").write_text('{"format": 1, "ep')
    assert await make_runner(run_dir=tmp_path, resume=True).run() == finished
    assert (tmp_path / "lc.csv").read_bytes() == curve
    assert (tmp_path / "errors.jsonl").read_text().endswith("\n")


async def test_another_runs_folder_is_refused_but_other_files_are_not(tmp_path):
    (tmp_path / "job.log").write_text("started")
    await make_runner(run_dir=tmp_path).run()
    before = contents(tmp_path)
    with pytest.raises(training.RunFolderError, match=r"run of 2 epochs\. Pass resume=True"):
        await make_runner(run_dir=tmp_path).run()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("resume", [False, True])
async def test_a_run_that_completed_no_epoch_gives_way_and_leaves_its_errors(tmp_path, resume):
    folder, loaders = tmp_path / "used", {"train": [*batches([4]), poisoned()]}
    with pytest.raises(training.NonFiniteError):
        await make_runner(make_trainer(width=5, lr=9, seed=1), loaders, run_dir=folder).run()
    (folder / "notes.txt").write_text("mine")
    result = await make_runner(run_dir=folder, resume=resume).run()
    assert result == await make_runner(run_dir=tmp_path / "new").run()
    assert (folder / "notes.txt").read_text() == "mine"
    (folder / "notes.txt").unlink()
    assert_same_run(folder, tmp_path / "new")
    assert [record["error"] for record in read_failures(folder)] == ["NonFiniteError"]
    page = (folder / "report.html").read_text()
    assert "Ended an earlier attempt" in page
    assert "Ended the run" not in page


@pytest.mark.parametrize("damaged", [False, True])
async def test_an_epoch_that_only_the_last_checkpoint_knows_of_is_kept(tmp_path, damaged):
    await make_runner(run_dir=tmp_path, epochs=1).run()
    (tmp_path / "lc.csv").write_text("epoch,lr,train_Loss,valid_Loss\n")
    if damaged:
        (tmp_path / "checkpoint_last.pth").write_bytes(b"damaged")
    before = contents(tmp_path)
    with pytest.raises(training.RunFolderError, match="holds another run"):
        await make_runner(run_dir=tmp_path).run()
    assert contents(tmp_path) == before


async def test_resuming_without_the_last_checkpoint_does_not_start_over_the_others(tmp_path):
    await make_runner(run_dir=tmp_path).run()
    (tmp_path / "checkpoint_last.pth").unlink()
    with pytest.raises(training.RunFolderError, match=r"no checkpoint_last\.pth"):
        await make_runner(run_dir=tmp_path, resume=True).run()


def test_checking_a_folder_creates_nothing_and_refuses_a_file(tmp_path):
    check_run_dir(tmp_path / "new", resume=False)
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(training.RunFolderError, match="not a folder"):
        check_run_dir(tmp_path / "file", resume=False)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda: {"trainer": make_trainer(width=9)}, r"different model \('0.weight' was \(8, 3\)"),
        (lambda: {"trainer": training.Trainer(torch.nn.Linear(3, 1), None, step)}, "different mo"),
        (lambda: {"trainer": make_trainer(schedule=lambda o: MultiStepLR(o, [1]))}, "is None, n"),
        (lambda: {"trainer": with_sgd(make_trainer().model)}, "its optimizer is Adam, not SGD"),
        (lambda: {"metrics": [training.Mean("Cost", "loss")]}, "it has columns"),
        (lambda: {"best": ("valid", "Loss")}, "it has best_column None"),
        (lambda: {"state": {"noise": Noise(0)}}, r"its state is \[\], not \['noise'\]"),
    ],
)
async def test_resuming_a_different_run_says_so_and_changes_no_file(tmp_path, changed, message):
    await make_runner(run_dir=tmp_path).run()
    before = contents(tmp_path)
    with pytest.raises(training.CheckpointError, match=message):
        await make_runner(run_dir=tmp_path, resume=True, epochs=3, **changed()).run()
    assert contents(tmp_path) == before


async def test_resuming_from_a_damaged_checkpoint_says_so_and_changes_no_file(tmp_path):
    await make_runner(run_dir=tmp_path).run()
    last = tmp_path / "checkpoint_last.pth"
    last.write_bytes(last.read_bytes()[:-200])
    before = contents(tmp_path)
    with pytest.raises(training.CheckpointError, match=r"checkpoint_last\.pth' is damaged"):
        await make_runner(run_dir=tmp_path, resume=True).run()
    assert contents(tmp_path) == before


def test_a_flipped_bit_anywhere_is_noticed(tmp_path):
    path = tmp_path / "c.pth"
    write_checkpoint(path, {"weights": torch.ones(4)})
    whole = path.read_bytes()
    for index in [*range(0, len(whole), 13), *range(len(whole) - 100, len(whole))]:
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
        with pytest.raises(training.CheckpointError, match="damaged"):
            read_checkpoint(path)


def test_missing_empty_and_newer_checkpoints_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "c.pth"
    with pytest.raises(training.CheckpointError, match="No such file"):
        read_checkpoint(path)
    path.touch()
    with pytest.raises(training.CheckpointError, match="damaged"):
        read_checkpoint(path)
    with monkeypatch.context() as patch:
        patch.setattr("training._folder.checkpoint.FORMAT", 3)
        write_checkpoint(path, {"bookmark": {}})
    with pytest.raises(training.CheckpointError, match="has format 3"):
        read_checkpoint(path)


def test_numpy_values_come_back_as_they_were_and_need_no_pickled_code(tmp_path):
    state = {
        "arrays": [np.arange(6, dtype=">u2").reshape(2, 3).T, np.zeros((0, 2)), np.array(["é"])],
        "scalars": (np.float32(0.1), np.bool_(True), np.array(2), 2**100, b"", b"\xff", {1}, None),
    }
    write_checkpoint(tmp_path / "c.pth", {"state": state})
    assert load(tmp_path / "c.pth")["format"] == 1
    back = read_checkpoint(tmp_path / "c.pth")["state"]
    assert repr(back) == repr(state)
    assert back["arrays"][0].flags.writeable


def test_a_value_that_needs_pickled_code_is_refused_by_name(tmp_path):
    with pytest.raises(training.SetupError, match=r"state\['a'\]\[1\], which is a Noise"):
        write_checkpoint(tmp_path / "c.pth", {"state": {"a": [0, Noise(0)]}})
    assert not list(tmp_path.iterdir())


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_write_that_runs_out_of_room_leaves_the_old_checkpoint(tmp_path):
    path = tmp_path / "c.pth"
    write_checkpoint(path, {"epoch": 1})
    before = contents(tmp_path)
    with pytest.raises(OSError, match=r"c\.pth") as caught, room_for(100_000):
        write_checkpoint(path, {"weights": torch.zeros(100_000)})
    assert caught.value.errno == errno.EFBIG
    assert contents(tmp_path) == before
