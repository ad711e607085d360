"""Mistakes that would otherwise cost a file or a run without a word."""

import random

import numpy as np
import pytest
import torch

import training


def runner(step=None, scheduler=None, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = training.Trainer(
        model,
        optimizer,
        step or (lambda model, batch: {"loss": model(batch).square().mean()}),
        scheduler=scheduler and scheduler(optimizer),
    )
    recorder = training.ErrorRecorder([training.Mean("Loss", "loss")])
    options = {"epochs": 1, "progress": False} | options
    return training.EpochRunner(trainer, {"train": [torch.ones(1, 1)]}, recorder, **options)


@pytest.mark.parametrize("resume", [False, True])
async def test_a_users_own_config_file_is_never_replaced(tmp_path, resume):
    (tmp_path / "config.toml").write_text("mine = 1\n")
    with pytest.raises(training.RunFolderError, match=r"config\.toml that no run wrote"):
        await runner(run_dir=tmp_path, resume=resume).run()
    assert (tmp_path / "config.toml").read_text() == "mine = 1\n"


@pytest.mark.parametrize(("mode", "maximize"), [("min", True), ("max", False)])
def test_a_plateau_scheduler_must_agree_with_the_best_metrics_direction(mode, maximize):
    def plateau(optimizer):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode=mode)

    with pytest.raises(training.SetupError, match="needs mode="):
        runner(scheduler=plateau, best=("train", "Loss"), maximize=maximize)


async def test_registered_generators_go_on_where_they_stopped(tmp_path):
    async def history(run_dir, epochs):
        state = {
            "torch": torch.Generator().manual_seed(1),
            "numpy": np.random.default_rng(2),
            "python": random.Random(3),
        }

        def step(model, batch):
            noise = state["numpy"].random() + state["python"].random()
            return {"loss": model(torch.rand(1, generator=state["torch"]) + noise).square().mean()}

        run = runner(step, run_dir=run_dir, epochs=epochs, state=state, resume=True)
        return (await run.run()).history

    await history(tmp_path / "broken", 2)
    assert await history(tmp_path / "broken", 4) == await history(tmp_path / "whole", 4)
