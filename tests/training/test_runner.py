import ast
import asyncio
import math
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, DistributedSampler

import training
from tests.training.line import (
    Awaited,
    Blocking,
    assert_same,
    batches,
    load,
    make_runner,
    make_trainer,
    read_curve,
    scripted,
    step,
)


def test_importing_the_package_does_not_load_torch():
    code = (
        "import sys, training, training.sources, training._folder.run_folder; training.SetupError; "
        "assert not hasattr(training, 'Nothing'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_stub_lists_the_names_that_load():
    *_, listing = ast.parse(Path(training.__file__).with_suffix(".pyi").read_text()).body
    loaded = [getattr(training, name).__name__ for name in training.__all__]
    assert sorted(loaded) == sorted(ast.literal_eval(listing.value))


@pytest.mark.parametrize("prefetch", [0, 1, 2, 5])
@pytest.mark.parametrize("kind", [list, Blocking, Awaited])
async def test_a_run_ends_with_the_weights_of_a_bare_loop(kind, prefetch):
    data = batches([8, 8, 5, 3, 6, 7, 2])
    bare = make_trainer()
    for batch in data * 3:
        bare.optimizer.zero_grad()
        step(bare.model, batch)["loss"].backward()
        bare.optimizer.step()

    trainer = make_trainer()
    loaders = {"valid": kind(batches([4], seed=1)), "train": kind(data)}
    runner = make_runner(trainer, loaders, epochs=3, train_loader="train", prefetch=prefetch)
    assert (await runner.run()).steps == 21
    assert_same(trainer.model.state_dict(), bare.model.state_dict())


async def test_the_folder_holds_the_curve_the_settings_and_the_checkpoints(tmp_path):
    metrics = [training.RMSE("Energy", "pred", "target", unit="eV"), training.Mean("Loss", "loss")]
    config = {"path": Path("a/b"), "net": {"sizes": (np.int64(3), 8)}, "unset": None, 'a"b': "é\n"}
    options = {"epochs": 5, "checkpoint_every": 2, "best": ("valid", "Loss"), "config": config}
    trainer = make_trainer(lr=3e-7)
    result = await make_runner(trainer, None, metrics, run_dir=tmp_path, **options).run()

    assert sorted(path.name for path in tmp_path.iterdir()) == [
        *(f"checkpoint_{label}.pth" for label in (0, 2, 4, "best", "last")),
        *("columns.json", "config.toml", "epoch_times.jsonl", "errors.jsonl"),
        *("lc.csv", "report.html"),
    ]
    curve = read_curve(tmp_path)
    assert (
        ",".join(curve[0]) == "epoch,lr,train_Energy_RMSE,train_Loss,valid_Energy_RMSE,valid_Loss"
    )
    assert [{key: float(cell) for key, cell in row.items()} for row in curve] == result.history
    assert float(curve[0]["lr"]) == 3e-7
    row = result.history[-1]
    assert row["valid_Energy_RMSE"] ** 2 == pytest.approx(row["valid_Loss"])

    settings = {"path": "a/b", "net": {"sizes": [3, 8]}, 'a"b': "é\n"}
    assert tomllib.loads((tmp_path / "config.toml").read_text()) == settings
    last = load(tmp_path / "checkpoint_last.pth")
    assert (last["epoch"], last["config"]) == (5, {**settings, "unset": None})
    assert last["scheduler_state_dict"] is None
    assert_same(last["model_state_dict"], trainer.model.state_dict())
    assert_same(last["optimizer_state_dict"]["state"], trainer.optimizer.state_dict()["state"])
    initial = load(tmp_path / "checkpoint_0.pth")
    assert_same(initial["model_state_dict"], make_trainer().model.state_dict())


async def test_without_a_folder_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = await make_runner(epochs=8, start_epoch=7).run()
    assert [row["epoch"] for row in result.history] == [7, 8]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("eval_grad", [False, True])
async def test_only_the_train_loader_runs_in_train_mode(eval_grad):
    modes = []

    def watching(model, batch):
        modes.append((model.training, torch.is_grad_enabled()))
        return step(model, batch)

    trainer = make_trainer(watching, eval_grad=eval_grad)
    await make_runner(trainer, {"a": batches([4]), "b": batches([4])}, train_loader="b").run()
    assert modes == [(False, eval_grad), (True, True)] * 2


@pytest.mark.parametrize(("maximize", "epoch", "value"), [(False, 3, 1), (True, 4, 5)])
async def test_best_is_the_first_epoch_with_the_best_value(tmp_path, maximize, epoch, value):
    result = await scripted([math.nan, 3, 1, 5, 1, 5], run_dir=tmp_path, maximize=maximize).run()
    assert (result.best_epoch, result.best_value) == (epoch, value)
    assert load(tmp_path / "checkpoint_best.pth")["epoch"] == epoch


async def test_a_plateau_scheduler_gets_this_epochs_value():
    seen = []

    class Watching(ReduceLROnPlateau):
        def step(self, metrics):
            seen.append(metrics)

    await scripted([3, 1, 2], schedule=Watching).run()
    assert seen == [3, 1, 2]


@pytest.mark.parametrize(("interval", "second"), [("epoch", 0.25), ("step", 0.5**4)])
async def test_the_logged_rate_is_the_one_that_the_epoch_began_with(interval, second):
    trainer = make_trainer(
        lr=0.5,
        schedule=lambda optimizer: ExponentialLR(optimizer, 0.5),
        scheduler_every=interval,
    )
    assert [row["lr"] for row in (await make_runner(trainer).run()).history] == [0.5, second]


@pytest.mark.parametrize("limit", [0.01, 1000])
async def test_clipping_agrees_with_torch(limit):
    data = batches([8])
    bare = make_trainer()
    step(bare.model, data[0])["loss"].backward()
    torch.nn.utils.clip_grad_norm_(bare.model.parameters(), limit)
    trainer = make_trainer(clip_grad_norm=limit)
    await make_runner(trainer, {"train": data}, epochs=1).run()
    torch.testing.assert_close(*([p.grad for p in t.model.parameters()] for t in (trainer, bare)))


async def test_sparse_gradients_are_checked_and_clipped():
    model = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    trainer = training.Trainer(
        model, optimizer, lambda model, ids: {"loss": model(ids).sum()}, clip_grad_norm=1
    )
    await make_runner(trainer, {"train": [torch.tensor([0, 0, 0, 2, 2, 2, 2])]}, epochs=1).run()
    assert model.weight.flatten().tolist() == pytest.approx([-0.6, 0, -0.8])


async def test_without_an_optimizer_the_step_optimises(tmp_path):
    owned = make_trainer()
    await make_runner(owned).run()
    inner = make_trainer()

    def own_step(model, batch):
        loss = step(model, batch)["loss"]
        if model.training:
            inner.optimizer.zero_grad()
            loss.backward()
            inner.optimizer.step()
        return {"critic": loss.item()}

    trainer = training.Trainer(inner.model, None, own_step)
    await make_runner(trainer, None, [training.Mean("Critic", "critic")], run_dir=tmp_path).run()
    assert_same(inner.model.state_dict(), owned.model.state_dict())
    assert read_curve(tmp_path)[0]["lr"] == ""


async def test_a_distributed_sampler_is_told_the_epoch():
    seen = []
    sampler = DistributedSampler(range(8), num_replicas=1, rank=0)
    loader = DataLoader(range(8), batch_size=8, sampler=sampler)
    trainer = training.Trainer(torch.nn.Identity(), None, lambda *_: {"loss": 0})
    await make_runner(trainer, {"train": loader}, after_step=lambda e: seen.append(e.batch)).run()
    assert sampler.epoch == 2
    assert seen[0].tolist() != seen[1].tolist()


async def test_plain_callbacks_run_on_the_worker_and_awaitables_on_the_loop():
    calls = []

    def plain(event):
        calls.append(("plain", event.step, threading.current_thread() is threading.main_thread()))

    async def awaited(event):
        await asyncio.sleep(0)
        calls.append(("async", event.step, threading.current_thread() is threading.main_thread()))

    def sometimes(event):
        return awaited(event) if event.step == 2 else None

    await make_runner(epochs=1, after_step=[sometimes, plain], after_epoch=awaited).run()
    assert calls == [
        ("plain", 1, False),
        ("async", 2, True),
        ("plain", 2, False),
        ("plain", 3, False),
        ("async", 3, True),
    ]


async def test_after_epoch_sees_the_figures_and_can_stop_the_run():
    events = []

    def patience(event):
        events.append(event)
        if not event.is_best:
            event.stop()

    result = await scripted([3, 2, 4, 1], after_epoch=patience).run()
    assert [event.metrics["valid"]["Score"] for event in events] == [3, 2, 4]
    assert [event.row for event in events] == result.history
    assert (result.epoch, result.stopped) == (3, True)


@pytest.mark.parametrize("kind", [list, Blocking, Awaited])
async def test_an_epoch_that_a_step_stops_is_evaluated_and_saved(tmp_path, kind):
    trainer = make_trainer()
    loaders = {"train": kind(batches([4] * 10)), "valid": kind(batches([4]))}
    result = await make_runner(
        trainer, loaders, epochs=9, run_dir=tmp_path, after_step=lambda e: e.step == 12 and e.stop()
    ).run()
    assert (result.epoch, result.steps, result.stopped) == (2, 12, True)
    assert result.history[-1]["valid_Loss"] > 0
    saved = load(tmp_path / "checkpoint_last.pth")["model_state_dict"]
    assert_same(saved, trainer.model.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"best": ("valid", "Los")}, "no metric called 'Los'. Choose from: 'Loss'"),
        ({"best": ("test", "Loss")}, "no loader called 'test'. Choose from: 'train', 'valid'"),
        ({"best": "Loss"}, "must be a pair"),
        ({"train_loader": "trainset"}, "no loader called 'trainset'"),
        ({"loaders": {"train": iter([1])}}, "one-shot iterator"),
        ({"loaders": {"train": (x for x in [1])}}, "one-shot iterator"),
        ({"loaders": {"train": aiter(Awaited([1]))}}, "one-shot iterator"),
        ({"loaders": {"train": iter(DataLoader([1]))}}, "one-shot iterator"),
        ({"loaders": {"train": 3}}, "not iterable"),
        ({"loaders": {"=1+1": [1]}}, "must start with a letter"),
        ({"loaders": {"a\nb": [1]}}, "control character"),
        ({"epochs": 2.5}, "epochs must be a whole number"),
        ({"prefetch": -1}, "prefetch must be at least 0"),
        ({"checkpoint_every": 0}, "checkpoint_every must be"),
        ({"resume": True}, "needs the run_dir"),
        ({"config": {"net": {"act": object()}}}, r"config\['net'\]\['act'\] is a object"),
        ({"state": {"counter": 3}}, "lacks state_dict"),
        ({"after_step": 3}, "after_step must be a function"),
    ],
)
def test_bad_arguments_are_refused_before_the_run(options, message):
    with pytest.raises(training.SetupError, match=message):
        make_runner(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": "3"},
        {"resume": "false"},
        {"maximize": "no"},
        {"progress": None},
        {"loaders": [[1]]},
        {"trainer": torch.nn.Identity()},
    ],
)
def test_an_argument_of_the_wrong_type_is_a_type_error_too(options):
    with pytest.raises(TypeError, match=next(iter(options))) as caught:
        make_runner(**options)
    assert isinstance(caught.value, training.SetupError)


def test_a_plateau_scheduler_without_a_metric_is_refused():
    with pytest.raises(training.SetupError, match="pass best="):
        make_runner(make_trainer(schedule=ReduceLROnPlateau))


async def test_an_iterator_that_rewinds_is_a_loader():
    class Rewinding:
        def __iter__(self):
            self.left = batches([4, 4])
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

    assert (await make_runner(loaders={"train": Rewinding()}).run()).steps == 4


async def test_an_empty_loader_is_refused_unless_it_may_be_empty(tmp_path):
    loaders = {"train": batches([4]), "valid": Awaited([])}
    with pytest.raises(training.SetupError, match="'valid' gave no batch in epoch 1"):
        await make_runner(loaders=loaders).run()

    loaders["valid"].may_be_empty = True
    options = {"run_dir": tmp_path, "best": ("valid", "Loss"), "resume": True}
    await make_runner(loaders=loaders, epochs=1, **options).run()
    result = await make_runner(loaders=loaders, **options).run()
    assert [row["valid_Loss"] for row in read_curve(tmp_path)] == ["", ""]
    assert result.best_epoch is None
