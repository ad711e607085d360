"""A whole run folder of format 1, which every later release must resume. Never write it again."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.training.line import contents, load, read_curve, read_failures
from training import RMSE, EpochRunner, ErrorRecorder, Trainer
from training._report import write_report

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-format-1"


def build(folder, *, seed, epochs, lr=0.1, **options):
    """The stored run had seed 0 and 2 epochs. Its draws are alike on every platform."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    own = torch.Generator().manual_seed(seed)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)

    def step(model, x):
        noise = (
            random.random() + np.random.random() + torch.rand(()) + torch.rand((), generator=own)
        )
        pred, target = model(x[:, None]).squeeze(1), 2 * x + 0.1 * noise
        return {"loss": (pred - target).square().mean(), "pred": pred, "target": target}

    class Train:
        def set_epoch(self, epoch):
            self.bad = [torch.tensor([torch.nan])] if epoch == 1 else []

        def __iter__(self):
            return iter([*torch.linspace(-1, 1, 8).split(4), *self.bad])

    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], gamma=0.5)
    return EpochRunner(
        Trainer(model, optimizer, step, scheduler=scheduler),
        {"train": Train(), "valid": [torch.linspace(0, 1, 3)]},
        ErrorRecorder([RMSE("Energy", "pred", "target", unit="eV")]),
        epochs=epochs,
        run_dir=folder,
        resume=True,
        best=("valid", "Energy_RMSE"),
        checkpoint_every=2,
        max_failures=1,
        config={"seed": 0, "net": {"sizes": [1, 1]}},
        state={"own": own},
        **options,
    )


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "run")


async def test_it_resumes_to_the_figures_of_an_unbroken_run(folder):
    result = await build(folder, seed=1, epochs=4).run()
    assert (result.epoch, result.steps, result.failures, result.best_epoch) == (4, 8, 1, 4)
    assert [row["lr"] for row in result.history] == [0.1, 0.05, 0.05, 0.025]
    errors = [row["valid_Energy_RMSE"] for row in result.history]
    assert errors == pytest.approx([0.980932, 0.981552, 0.924947, 0.845038], rel=1e-4)
    assert read_curve(folder)[:2] == read_curve(FIXTURE)
    assert [(r["format"], r["error"]) for r in read_failures(folder)] == [(1, "NonFiniteError")]


async def test_it_has_every_file_that_a_run_writes_and_its_text_is_written_alike(tmp_path):
    await build(tmp_path, seed=0, epochs=2).run()
    new, stored = contents(tmp_path), contents(FIXTURE)
    assert new.keys() == {*stored, "epoch_times.jsonl"}  # whose fixture is times-v1
    assert [new[name] for name in ("config.toml", "columns.json")] == [
        stored[name] for name in ("config.toml", "columns.json")
    ]
    assert read_failures(tmp_path)[0].keys() == read_failures(FIXTURE)[0].keys()
    for path in FIXTURE.glob("*.pth"):
        assert load(path)["format"] == 1
        assert load(path).keys() == load(tmp_path / path.name).keys()


async def test_its_settings_are_compared_on_resume(folder):
    with pytest.warns(UserWarning, match=r"optimizer\.initial_lr is 0\.1, not 0\.3"):
        await build(folder, seed=0, epochs=2, lr=0.3).run()


def test_it_is_reported(folder):
    run = write_report(folder)
    assert (run.epochs, run.failure_count, run.notes) == ([1, 2], 1, [])
    assert (run.best.epoch, run.best.unit) == (1, "eV")
    assert run.settings == {"seed": "0", "net.sizes": "[1, 1]"}
