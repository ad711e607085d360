import copy

import pytest
import torch

import training
from tests.training.line import (
    Awaited,
    Blocking,
    assert_same,
    batches,
    make_runner,
    make_trainer,
    poisoned,
    read_failures,
    step,
)


def faulty(model, batch):
    outputs = step(model, batch)
    match batch.get("fault"):
        case "exception":
            raise KeyError('odd "text"\n')
        case "gradient":
            outputs["loss"] = outputs["loss"] + (outputs["pred"].sum() * 0).sqrt()
        case "backward":
            outputs["loss"].register_hook(lambda _: 1 / 0)
    return outputs


def bad_batch(fault):
    return poisoned() if fault == "loss" else {**batches([4], seed=5)[0], "fault": fault}


def steady_trainer():
    trainer = make_trainer(faulty)
    trainer.model[2].p = 0.0  # A skipped step still draws its dropout mask.
    return trainer


@pytest.mark.parametrize("fault", ["exception", "loss", "gradient"])
async def test_a_skipped_step_reaches_neither_the_model_nor_the_metrics(tmp_path, fault):
    first, second = batches([8, 5])
    clean, troubled = steady_trainer(), steady_trainer()
    expected = await make_runner(clean, {"train": [first, second]}).run()
    loaders = {"train": [first, bad_batch(fault), second]}
    result = await make_runner(troubled, loaders, run_dir=tmp_path, max_failures=2).run()

    assert_same(troubled.model.state_dict(), clean.model.state_dict())
    assert (result.history, result.steps, result.failures) == (expected.history, 4, 2)
    records = read_failures(tmp_path)
    places = [(r["epoch"], r["loader"], r["step"], r["skipped"]) for r in records]
    assert places == [(1, "train", 2, True), (2, "train", 2, True)]
    assert records[0]["error"] == ("KeyError" if fault == "exception" else "NonFiniteError")


async def test_a_failure_is_recorded_and_raised_as_itself(tmp_path):
    trainer = steady_trainer()
    before = copy.deepcopy(trainer.model.state_dict())
    with pytest.raises(KeyError, match="odd"):
        await make_runner(trainer, {"train": [bad_batch("exception")]}, run_dir=tmp_path).run()
    (record,) = read_failures(tmp_path)
    assert not record["skipped"]
    assert "in faulty" in record["traceback"]
    assert_same(trainer.model.state_dict(), before)


async def test_the_budget_covers_evaluation_and_survives_a_resume(tmp_path):
    loaders = {"train": batches([4]), "valid": [*batches([4]), poisoned()]}
    options = {"run_dir": tmp_path, "max_failures": 2, "resume": True}
    await make_runner(loaders=loaders, epochs=2, **options).run()
    with pytest.raises(training.NonFiniteError, match="the loss is nan"):
        await make_runner(loaders=loaders, epochs=3, **options).run()
    assert [record["skipped"] for record in read_failures(tmp_path)] == [True, True, False]


async def test_an_exception_in_backward_is_never_skipped(tmp_path):
    loaders = {"train": [bad_batch("backward")]}
    with pytest.raises(ZeroDivisionError):
        await make_runner(steady_trainer(), loaders, run_dir=tmp_path, max_failures=9).run()
    assert [record["skipped"] for record in read_failures(tmp_path)] == [False]


async def test_huge_finite_gradients_are_clipped_and_not_skipped():
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    trainer = training.Trainer(model, optimizer, lambda m, x: {"loss": m(x)}, clip_grad_norm=5)
    await make_runner(trainer, {"train": [torch.tensor([3e30, 4e30])]}, epochs=1).run()
    assert model.weight.flatten().tolist() == pytest.approx([-3, -4])


async def test_a_buffer_that_a_bad_step_replaced_is_put_back():
    def replacing(model, batch):
        model.average = model.average + batch["x"].mean()
        return step(model, batch)

    trainer = make_trainer(replacing)
    trainer.model.register_buffer("average", torch.ones(()))
    await make_runner(trainer, {"train": [poisoned()]}, epochs=1, max_failures=1).run()
    assert trainer.model.average == 1


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("kind", [Blocking, Awaited])
async def test_a_loaders_error_comes_after_its_good_batches(tmp_path, kind, prefetch):
    steps = []
    loaders = {"train": kind([*batches([4, 4]), TimeoutError("disk")])}
    options = {"prefetch": prefetch, "max_failures": 9, "after_step": steps.append}
    with pytest.raises(TimeoutError, match="disk") as caught:
        await make_runner(loaders=loaders, run_dir=tmp_path, **options).run()
    assert not hasattr(caught.value, "__notes__")
    assert len(steps) == 2
    assert [(r["loader"], r["step"]) for r in read_failures(tmp_path)] == [("train", 3)]


@pytest.mark.parametrize("hook", ["after_step", "after_epoch"])
async def test_an_async_callbacks_error_ends_the_run(tmp_path, hook):
    async def broken(event):
        raise LookupError("callback")

    loader = Awaited(batches([4] * 9))
    with pytest.raises(LookupError, match="callback"):
        await make_runner(loaders={"train": loader}, run_dir=tmp_path, **{hook: broken}).run()
    assert loader.open == 0
    assert [record["message"] for record in read_failures(tmp_path)] == ["callback"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o: o["loss"], "the step returned Tensor"),
        (lambda o: {"cost": o["loss"]}, "no step output called 'loss'. Choose from: 'cost'"),
        (lambda o: {"loss": o["loss"]}, "no step output called 'pred'. Choose from: 'loss'"),
        (lambda o: {"loss": o["pred"]}, r'"loss" has shape \(8,\)'),
        (lambda o: {"loss": o["loss"].item()}, '"loss" is a float'),
    ],
)
async def test_outputs_that_cannot_work_are_never_skipped(change, message):
    trainer = make_trainer(lambda model, batch: change(step(model, batch)))
    metrics = [training.MAE("E", "pred", "target")]
    with pytest.raises(training.SetupError, match=message):
        await make_runner(trainer, None, metrics, max_failures=99).run()
