"""Resuming with another rate or schedule. Any warning that a test does not expect fails it."""

import re

import pytest
import torch
from torch.optim import lr_scheduler as lrs

import training
from tests.training.line import assert_same, load, make_runner, make_trainer, step

SCHEDULES = {
    "none": None,
    "cosine": lambda o: lrs.CosineAnnealingLR(o, 6),
    "restarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 1, 2),
    "cycle": lambda o: lrs.OneCycleLR(o, 0.1, total_steps=5),
    "lambda": lambda o: lrs.LambdaLR(o, lambda epoch: 0.5**epoch),
    "plateau": lambda o: lrs.ReduceLROnPlateau(o, patience=0, threshold=0.99),
    "sequence": lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.MultiStepLR(o, [1])], [1]),
}


def resume(trainer, folder, epochs, **options):
    options |= {"run_dir": folder, "resume": True, "best": ("valid", "Loss")}
    return make_runner(trainer, epochs=epochs, **options).run()


@pytest.mark.parametrize("name", SCHEDULES)
async def test_a_rate_that_only_the_schedule_has_changed_gets_no_warning(tmp_path, name):
    trainer = make_trainer(schedule=SCHEDULES[name])
    await resume(trainer, tmp_path, 3)
    await resume(trainer, tmp_path, 4)
    result = await resume(make_trainer(schedule=SCHEDULES[name]), tmp_path, 5)
    assert (result.history[-1]["lr"] == 0.02) == (name == "none")


async def test_a_rate_that_a_callback_has_changed_gets_no_warning(tmp_path):
    trainer = make_trainer()
    await resume(trainer, tmp_path, 1, after_epoch=lambda _: set_rate(trainer.optimizer, 0.001))
    assert (await resume(make_trainer(), tmp_path, 2)).history[-1]["lr"] == 0.001


def set_rate(optimizer, rate):
    optimizer.param_groups[0]["lr"] = rate


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("none", {"lr": 0.5}, "optimizer.lr is 0.02, not 0.5"),
        ("cosine", {"lr": 0.5}, "optimizer.initial_lr is 0.02, not 0.5"),
        ("plateau", {"lr": 0.5}, "optimizer.lr is 0.02, not 0.5"),
        (
            "cosine",
            {"schedule": lambda o: lrs.CosineAnnealingLR(o, 14, 0.001)},
            "scheduler.T_max is 6, not 14; scheduler.eta_min is 0.0, not 0.001",
        ),
    ],
)
async def test_each_resume_names_the_settings_that_it_ignores(tmp_path, name, changes, message):
    options = {"schedule": SCHEDULES[name]}
    unbroken = await resume(make_trainer(**options), tmp_path / "a", 4)
    await resume(make_trainer(**options), tmp_path / "b", 2)
    for epochs in (3, 4):
        with pytest.warns(UserWarning, match=re.escape(f"not yours: {message}. To change")):
            result = await resume(make_trainer(**options | changes), tmp_path / "b", epochs)
    assert result == unbroken


async def test_a_registered_optimizers_ignored_setting_is_named_with_its_group(tmp_path):
    def state(rate):
        first, second = ([torch.zeros(1, requires_grad=True)] for _ in range(2))
        return {"critic": torch.optim.SGD([{"params": first}, {"params": second, "lr": rate}])}

    await resume(make_trainer(), tmp_path, 1, state=state(0.5))
    with pytest.warns(UserWarning, match=re.escape("state['critic'][1].lr is 0.5, not 0.25")):
        await resume(make_trainer(), tmp_path, 2, state=state(torch.tensor(0.25)))


async def test_a_load_hook_changes_the_rate_in_the_same_folder(tmp_path):
    await resume(make_trainer(), tmp_path, 1)
    trainer = make_trainer(lr=0.001)
    trainer.optimizer.register_load_state_dict_post_hook(lambda loaded: set_rate(loaded, 0.001))
    await resume(trainer, tmp_path, 2)
    result = await resume(make_trainer(lr=0.001), tmp_path, 3)
    assert [row["lr"] for row in result.history] == [0.02, 0.001, 0.001]


async def test_a_new_folder_goes_on_from_a_checkpoint_with_a_new_schedule(tmp_path):
    await resume(make_trainer(schedule=SCHEDULES["cosine"]), tmp_path / "a", 2)
    saved, model = load(tmp_path / "a/checkpoint_last.pth"), make_trainer(seed=1).model
    model.load_state_dict(saved["model_state_dict"])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    moments = saved["optimizer_state_dict"]["state"]
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
    trainer = training.Trainer(model, optimizer, step, scheduler=lrs.ExponentialLR(optimizer, 0.5))
    result = await resume(trainer, tmp_path / "b", 4, start_epoch=saved["epoch"] + 1)
    assert [(row["epoch"], row["lr"]) for row in result.history] == [(3, 0.5), (4, 0.25)]
    assert optimizer.state_dict()["state"][0]["step"] == 12
    assert_same(
        load(tmp_path / "b/checkpoint_0.pth")["model_state_dict"], saved["model_state_dict"]
    )
