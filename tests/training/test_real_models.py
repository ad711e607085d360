"""What people do to real models and optimizers, which the runner must neither undo nor forget."""

import numpy as np
import pytest
import schedulefree
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import rbcore
import training
from tests.training import line, plain
from training.sources.timesplit._slots import Slot, SlotBatch


@pytest.mark.parametrize(
    ("in_eval", "is_frozen", "is_held"),
    [
        ("0.1", False, True),
        ("0", True, True),
        ("0", False, False),
        ("", True, False),
    ],
)
async def test_statistics_that_the_user_has_stopped_stay(in_eval, is_frozen, is_held):
    norm = nn.BatchNorm1d(3).requires_grad_(not is_frozen)
    model = nn.Sequential(nn.Sequential(nn.Dropout(0.1), norm), nn.Linear(3, 1))
    model.get_submodule(in_eval).eval()
    modes = []
    for _ in range(2):
        trainer = training.Trainer(model, plain.optimizer_of(model), line.step)
        await line.make_runner(
            trainer, after_step=lambda _: modes.append(model[0][0].training)
        ).run()
    assert bool((norm.running_mean == 0).all()) == is_held
    assert all(modes)


def thaw(trainer):
    trainer.model[0].requires_grad_(True)


def add_group(trainer):
    thaw(trainer)
    trainer.optimizer.add_param_group({"params": trainer.model[0].parameters(), "lr": 0.3})


def change_dropout(trainer):
    trainer.model[2].p = 0.5


def freeze(trainer):
    trainer.model[3].requires_grad_(False)


@pytest.mark.parametrize("change", [thaw, add_group, change_dropout, freeze])
async def test_what_a_callback_changed_survives_a_resume(tmp_path, change):
    async def run(folder, epochs):
        model = line.make_trainer().model
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam((model[1:] if change is add_group else model).parameters())
        trainer = training.Trainer(model, optimizer, line.step)
        await line.make_runner(
            trainer,
            epochs=epochs,
            run_dir=tmp_path / folder,
            resume=True,
            after_epoch=lambda event: change(trainer) if event.epoch == 1 else None,
        ).run()

    await run("unbroken", 3)
    for epochs in (1, 2, 3):
        await run("run", epochs)
    line.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # as torch imports its compiler
@pytest.mark.parametrize("first", [False, True])
async def test_a_resume_takes_the_keys_of_a_compiled_model_or_a_plain_one(tmp_path, first):
    batches = line.batches([4, 4])
    for epochs, is_compiled in ((1, first), (2, not first)):
        inner = plain.network()
        model = torch.compile(inner, backend="eager") if is_compiled else inner
        trainer = training.Trainer(model, plain.optimizer_of(model), line.step)
        options = {"epochs": epochs, "run_dir": tmp_path, "resume": True}
        await line.make_runner(trainer, {"train": batches}, **options).run()
        saved = line.load(tmp_path / "checkpoint_last.pth")["model_state_dict"]
        assert saved.keys() == model.state_dict().keys()
    line.assert_same(inner.state_dict(), plain.train(plain.groups(batches, 1) * 2))


async def test_a_device_keeps_the_type_of_the_projects_own_batches():
    buffer, seen = rbcore.ReplayBuffer(4), []
    buffer.extend({"x": np.arange(4)})
    rows = buffer.sample(3)
    slots = SlotBatch({"id": Slot(np.arange(2), np.arange(3))})
    trainer = training.Trainer(nn.Identity(), None, lambda _, b: seen.append(b) or {}, device="cpu")
    await training.EpochRunner(
        trainer, {"train": [rows, slots]}, training.ErrorRecorder([]), epochs=1
    ).run()
    assert list(map(type, seen)) == [rbcore.Batch, SlotBatch]
    assert (seen[0].ids.tolist(), seen[1].rows) == (rows.ids.tolist(), 2)


def schedule_free():
    model = plain.network()
    return model, schedulefree.AdamWScheduleFree(model.parameters(), lr=0.1)


async def test_a_schedule_free_optimizer_evaluates_and_saves_its_averaged_weights(tmp_path):
    batches, (valid,) = line.batches([8] * 5), line.batches([9], seed=1)
    model, optimizer = schedule_free()
    for _ in range(2):
        optimizer.train()
        for batch in batches:
            optimizer.zero_grad()
            line.step(model, batch)["loss"].backward()
            optimizer.step()
        optimizer.eval()

    for _ in range(2):
        runner = line.make_runner(
            training.Trainer(*schedule_free(), line.step),
            {"train": batches, "valid": [valid]},
            run_dir=tmp_path,
            resume=True,
            after_step=line.at_step(7, lambda: runner.suspend()),  # noqa: B023
        )
        result = await runner.run()
    assert result.history[-1]["valid_Loss"] == line.step(model, valid)["loss"].item()
    saved = line.load(tmp_path / "checkpoint_last.pth")["model_state_dict"]
    line.assert_same(saved, model.state_dict())


class Forgetful:
    def __init__(self, model):
        self.inner = plain.optimizer_of(model)
        self.param_groups, self.zero_grad = self.inner.param_groups, self.inner.zero_grad

    def step(self):
        self.inner.step()


class Unsaveable(torch.optim.SGD):
    def state_dict(self):
        return {**super().state_dict(), "rule": lambda: None}


class NeedsLoss(torch.optim.lr_scheduler.ExponentialLR):
    def step(self, loss=None, *, metric):
        pass

    def _initial_step(self):
        pass


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        (lambda model: (torch.optim.LBFGS(model.parameters()), None), "LBFGS needs a closure"),
        (lambda model: (Forgetful(model), None), "lacks state_dict"),
        (lambda model: (Unsaveable(model.parameters()), None), "cannot hold .*rule"),
        (lambda model: (sgd := plain.optimizer_of(model), NeedsLoss(sgd, 1)), "needs 'metric'"),
    ],
)
async def test_what_cannot_be_driven_or_resumed_is_refused_before_a_step(tmp_path, parts, text):
    async def run():
        optimizer, scheduler = parts(model := plain.network())
        trainer = training.Trainer(model, optimizer, lambda *_: 1 / 0, scheduler=scheduler)
        await line.make_runner(trainer, run_dir=tmp_path).run()

    with pytest.raises(training.SetupError, match=text):
        await run()


class Tagged(torch.Tensor):
    pass


async def test_a_buffer_of_a_tensor_subclass_resumes(tmp_path):
    for epochs, value in ((1, 7.0), (2, 0.0)):
        trainer = line.make_trainer()
        trainer.model.register_buffer("tag", torch.full((2,), value).as_subclass(Tagged))
        await line.make_runner(trainer, epochs=epochs, run_dir=tmp_path, resume=True).run()
    assert (type(trainer.model.tag), trainer.model.tag.tolist()) == (Tagged, [7, 7])


async def mean_of_graphs(**outputs):
    graphs = [
        {"pos": torch.zeros(n, 3), "y": torch.full((2,), y)} for n, y in ((4, 1.0), (96, 3.0))
    ]
    trainer = training.Trainer(nn.Identity(), None, lambda _, b: {"loss": b["y"].mean(), **outputs})
    result = await line.make_runner(trainer, {"train": graphs}).run()
    return result.history[0]["train_Loss"]


async def test_a_guess_at_the_rows_is_warned_of_once():
    assert await mean_of_graphs(rows=2) == 2
    with pytest.warns(UserWarning, match='"rows"') as caught:
        assert await mean_of_graphs() == 2.92
    assert len(caught) == 1


async def test_a_sampler_that_pads_is_warned_of():
    def loader(rows):
        return DataLoader(rows, sampler=DistributedSampler(rows, num_replicas=2, rank=0))

    trainer = training.Trainer(nn.Identity(), None, lambda _, y: {"loss": y.mean()})
    with pytest.warns(UserWarning, match="repeats 1 row"):
        await line.make_runner(trainer, {"train": loader([9.0] + [1.0] * 4)}).run()
    await line.make_runner(trainer, {"train": loader([9.0, 1.0, 1.0, 1.0])}).run()


async def test_accuracy_ignores_the_label_it_is_told_to():
    outputs = {"logits": torch.eye(4)[None], "labels": torch.tensor([[0, -100, 2, 1]])}
    trainer = training.Trainer(nn.Identity(), None, lambda _, batch: batch)
    metric = training.Accuracy("Next", "logits", "labels", ignore=-100)
    figures = await line.make_runner(trainer, {"test": [outputs]}, [metric]).evaluate()
    assert figures == {"test": {"Next_Accuracy": 2 / 3}}


async def test_training_on_the_only_loader_called_test_is_warned_of():
    loaders = {"test": line.batches([4])}
    with pytest.warns(UserWarning, match=r"evaluate\(\)"):
        await line.make_runner(loaders=loaders).run()
    await line.make_runner(loaders=loaders, train_loader="test").run()
