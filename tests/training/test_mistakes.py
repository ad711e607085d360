"""Mistakes that would otherwise cost a file or a run without a word."""

import random

import numpy as np
import pytest
import torch

import training
from tests.training.line import batches, contents, make_runner, make_trainer, step


def runner(own_step=None, scheduler=None, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = training.Trainer(
        model,
        optimizer,
        own_step or (lambda model, batch: {"loss": model(batch).square().mean()}),
        scheduler=scheduler and scheduler(optimizer),
    )
    recorder = training.ErrorRecorder([training.Mean("Loss", "loss")])
    options = {"epochs": 1, "progress": False} | options
    return training.EpochRunner(trainer, {"train": [torch.ones(1, 1)]}, recorder, **options)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    "name",
    ["config.toml", "lc.csv", "errors.jsonl", "columns.json", "report.html", "checkpoint_0.pth"],
)
async def test_a_users_own_file_is_never_replaced(tmp_path, name, resume):
    (tmp_path / name).write_text("mine = 1\n")
    with pytest.raises(training.RunFolderError, match=name):
        await runner(run_dir=tmp_path, resume=resume).run()
    assert contents(tmp_path) == {name: b"mine = 1\n"}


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

        def noisy(model, batch):
            noise = state["numpy"].random() + state["python"].random()
            return {"loss": model(torch.rand(1, generator=state["torch"]) + noise).square().mean()}

        run = runner(noisy, run_dir=run_dir, epochs=epochs, state=state, resume=True)
        return (await run.run()).history

    await history(tmp_path / "broken", 2)
    assert await history(tmp_path / "broken", 4) == await history(tmp_path / "whole", 4)


@pytest.mark.parametrize("kind", [training.Accuracy, training.AUC])
def test_a_score_is_not_minimised_unless_that_is_asked_for(kind):
    options = {"metrics": [kind("Top", "p", "y")], "best": ("valid", f"Top_{kind.__name__}")}
    with pytest.raises(training.SetupError, match=r"keep the worst 'Top_.*maximize=True"):
        make_runner(**options)
    for maximize in (False, True):
        make_runner(**options, maximize=maximize)
    make_runner(**options | {"metrics": [kind("Top", "p", "y", scale=-1)]})


def test_a_train_loader_that_is_only_evaluated_gets_a_warning_unless_that_is_asked_for():
    loaders = {"val": batches([4]), "trainset": batches([4])}
    with pytest.warns(UserWarning, match="first loader, 'val', and only evaluates 'trainset'"):
        make_runner(loaders=loaders)
    make_runner(loaders=loaders, train_loader="val")
    make_runner(loaders={"train": batches([4]), "train_eval": batches([4])})


def test_a_cycle_of_steps_that_is_stepped_by_epoch_gets_a_warning():
    def cycle(steps):
        return lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=steps)

    with pytest.warns(UserWarning, match='plans 24 steps.*scheduler_every="step"'):
        make_runner(make_trainer(schedule=cycle(24)), epochs=8)
    make_runner(make_trainer(schedule=cycle(24), scheduler_every="step"), epochs=8)
    make_runner(make_trainer(schedule=cycle(8)), epochs=8)


async def test_an_optimizer_that_needs_a_closure_is_refused_with_a_fix_that_works(tmp_path):
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.LBFGS(model.parameters())
    with pytest.raises(training.SetupError, match=r"LBFGS needs a closure.*optimizer=None"):
        training.Trainer(model, optimizer, step)

    def own_step(model, batch):
        def closure():
            optimizer.zero_grad()
            (loss := step(model, batch)["loss"]).backward()
            return loss

        if model.training:
            optimizer.step(closure)
        return step(model, batch)

    trainer = training.Trainer(model, None, own_step)
    options = {"run_dir": tmp_path, "resume": True, "state": {"optimizer": optimizer}}
    for epochs in (1, 2):
        result = await make_runner(trainer, epochs=epochs, **options).run()
    assert result.history[-1]["valid_Loss"] < 1e-6
