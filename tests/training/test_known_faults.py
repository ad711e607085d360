"""Faults of SevenNet's epoch loop, and bad input that a whole run must meet well.

The other faults are tested beside their features: the plateau scheduler's value in
test_runner.py; the best value, atomic saves, the RNG and the single lc.csv in test_resume.py.
"""

import errno

import pytest
import torch

import training
from tests.training.line import (
    batches,
    load,
    make_runner,
    make_trainer,
    read_curve,
    read_failures,
    step,
)
from tests.training.test_resume import room_for
from training._folder.checkpoint import read_checkpoint


async def test_the_last_epoch_is_saved_though_it_is_no_multiple_of_the_period(tmp_path):
    trainer = make_trainer()
    await make_runner(trainer, epochs=3, checkpoint_every=2, run_dir=tmp_path).run()
    last = load(tmp_path / "checkpoint_last.pth")
    assert last["epoch"] == 3
    assert torch.equal(last["model_state_dict"]["0.weight"], trainer.model[0].weight)


async def test_a_tiny_rate_is_logged_in_full(tmp_path):
    await make_runner(make_trainer(lr=3e-7), epochs=1, run_dir=tmp_path).run()
    assert float(read_curve(tmp_path)[0]["lr"]) == 3e-7


async def test_the_best_metric_is_picked_by_its_whole_name():
    metrics = [training.Mean("TotalLoss", "loss", scale=-1), training.Mean("Loss", "loss")]
    result = await make_runner(metrics=metrics, best=("valid", "Loss")).run()
    assert result.best_value == min(row["valid_Loss"] for row in result.history)


@pytest.mark.parametrize("name", ["Loss", "TotalLos"])
def test_a_mistyped_or_partial_metric_is_refused_before_anything_is_written(tmp_path, name):
    metrics = [training.Mean("TotalLoss", "loss")]
    with pytest.raises(training.SetupError, match="Choose from: 'TotalLoss'"):
        make_runner(metrics=metrics, best=("valid", name), run_dir=tmp_path)
    assert not list(tmp_path.iterdir())


async def test_shapes_that_would_broadcast_end_the_run_in_its_first_step():
    def column(model, batch):
        return step(model, batch) | {"target": batch["y"][:, None]}

    steps, metrics = [], [training.RMSE("E", "pred", "target")]
    runner = make_runner(
        make_trainer(column), None, metrics, max_failures=9, after_step=steps.append
    )
    with pytest.raises(training.SetupError, match=r"shape \(8,\), but 'target' has \(8, 1\)"):
        await runner.run()
    assert not steps


async def test_a_run_that_fills_the_disk_resumes_from_its_last_checkpoint(tmp_path):
    def runner(folder, epochs):
        return make_runner(make_trainer(width=4000), run_dir=folder, epochs=epochs, resume=True)

    await runner(tmp_path / "full", 1).run()
    last = tmp_path / "full" / "checkpoint_last.pth"
    with (
        pytest.raises(OSError, match=r"checkpoint_last\.pth") as caught,
        room_for(last.stat().st_size // 2),
    ):
        await runner(tmp_path / "full", 2).run()
    assert caught.value.errno == errno.EFBIG
    assert read_checkpoint(last)["epoch"] == len(read_curve(tmp_path / "full")) == 1
    assert await runner(tmp_path / "full", 2).run() == await runner(tmp_path / "roomy", 2).run()


async def test_odd_names_and_messages_stay_text_in_the_files(tmp_path):
    name, message = 'a,"b" [/red]', 'line\n{"skipped": false}\x1b[2J\udc80'

    def failing(model, batch):
        if batch is None:
            raise ValueError(message)
        return step(model, batch)

    loaders, metrics = {name: [None, *batches([4])]}, [training.Mean("=1,2", "loss")]
    options = {"epochs": 1, "run_dir": tmp_path, "max_failures": 1}
    await make_runner(make_trainer(failing), loaders, metrics, **options).run()
    assert list(read_curve(tmp_path)[0]) == ["epoch", "lr", f"{name}_=1,2"]
    assert [(r["loader"], r["message"]) for r in read_failures(tmp_path)] == [(name, message)]
