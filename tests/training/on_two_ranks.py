"""What `test_ranks.py` runs under torchrun. Each scenario leaves a report from each rank."""

import asyncio
import contextlib
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import training
from rbcore.service import ReplayClient, ReplayServer
from tests.training import line
from tests.training.line import assert_same, batches, make_runner, make_trainer
from tests.training.sources import queues, rollouts
from tests.training.torchrun import RANK, play, report
from tests.waiting import until

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def shards():
    return {"train": batches([[8, 8, 5], [6]][RANK], seed=RANK), "valid": batches([[7], []][RANK])}


def assert_alike(model):
    mine = torch.cat([value.double().reshape(-1) for value in model.state_dict().values()])
    both = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(both, mine)
    assert_same(*both)


def sgd(step=line.step, seed=0, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    model.unused = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
    return training.Trainer(model, optimizer, step, **options)


def by_hand(steps, step=line.step, clip=None):
    """The model that one process gets from the mean loss of each step's batches."""
    trainer = sgd()
    for group in steps:
        trainer.optimizer.zero_grad()
        torch.stack([step(trainer.model, batch)["loss"] for batch in group]).mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(trainer.model.parameters(), clip)
        trainer.optimizer.step()
    return trainer.model.state_dict()


class Starved:
    """Gives one batch, and then waits for ever, as a limiter does without actors."""

    async def __aiter__(self):
        yield batches([4])[0]
        await asyncio.Event().wait()


class Total:
    def __init__(self):
        self.value = np.zeros(2)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@scenario
async def figures_over_uneven_shards_equal_numpys(folder):
    whole = batches([7, 2, 9, 1, 4], seed=3)
    whole[3]["y"][0] = whole[0]["y"][2] = torch.nan

    def step(model, batch):
        outputs = line.step(model, batch)
        return outputs if model.training else {"pred": outputs["pred"], "target": batch["y"]}

    trainer = make_trainer(step)
    metrics = [kind("E", "pred", "target") for kind in (training.RMSE, training.MAE)]
    loaders = {**shards(), "valid": [whole[:1], whole[1:]][RANK]}
    result = await make_runner(trainer, loaders, metrics, run_dir=folder).run()
    x, y = (torch.cat([batch[key] for batch in whole]) for key in "xy")
    errors = trainer.model.eval()(x).squeeze(1).detach().double().numpy() - y.numpy()
    assert result.history[-1]["valid_E_RMSE"] == pytest.approx(np.nanmean(errors**2) ** 0.5)
    assert result.history[-1]["valid_E_MAE"] == pytest.approx(np.nanmean(abs(errors)))
    assert [float(row["valid_E_MAE"]) for row in line.read_curve(folder)] == [
        row["valid_E_MAE"] for row in result.history
    ]


@scenario
async def forces_are_learnt_from_the_clipped_mean_gradient(folder):
    def step(model, batch):
        x = batch["x"].clone().requires_grad_()
        (force,) = torch.autograd.grad(model(x).sum(), x, create_graph=model.training)
        return {"loss": (force - 1).square().mean() + model(x).square().mean()}

    data = batches([4, 5, 6, 7])
    trainer, seen = sgd(step, seed=RANK, clip_grad_norm=0.5, eval_grad=True), []
    loaders = {**shards(), "train": [data[:1], data[1:]][RANK]}
    await make_runner(trainer, loaders, epochs=1, after_step=seen.append).run()
    expected = by_hand([data[:2], data[2:3], data[3:]], step, clip=0.5)
    torch.testing.assert_close(trainer.model.state_dict(), expected)
    assert [event.batch is None for event in seen] == [False, RANK == 0, RANK == 0]
    assert {event.rank for event in seen} == {RANK}


@scenario
async def a_nan_or_an_exception_on_one_rank_is_skipped_by_both(folder):
    data, trainer = batches([4, 5, 6, 7]), sgd()
    train = [[data[0], data[1], {}], [line.poisoned(), data[2], data[3]]][RANK]
    runner = make_runner(trainer, {"train": train}, epochs=1, max_failures=2, run_dir=folder)
    result = await runner.run()
    assert (result.steps, result.failures) == (1, 2)
    torch.testing.assert_close(trainer.model.state_dict(), by_hand([data[1:3]]))
    records = [(r["rank"], r["step"], r["error"]) for r in line.read_failures(folder)]
    assert records == [(1, 1, "NonFiniteError"), (0, 3, "KeyError")]


@scenario
async def a_nan_beyond_the_budget_ends_both_and_reaches_neither_model(folder):
    trainer = make_trainer()
    train = [batches([4]), [line.poisoned()]][RANK]
    with pytest.raises(training.NonFiniteError, match="the loss is nan"):
        await make_runner(trainer, {"train": train}).run()
    assert_same(trainer.model.state_dict(), make_trainer().model.state_dict())


@scenario
async def a_failure_ends_a_waiting_rank_with_its_cause(folder):
    def fail(event):
        if RANK:
            raise OSError("out of paper")

    with pytest.raises([training.RankError, OSError][RANK], match="out of paper"):
        await make_runner(None, {"train": Starved()}, run_dir=folder, after_step=fail).run()
    if not RANK:
        assert [(r["rank"], r["skipped"]) for r in line.read_failures(folder)] == [(1, False)]


@scenario
async def stop_on_one_rank_stops_a_waiting_one(folder):
    stop = (lambda event: event.stop()) if RANK else None
    train = batches([4, 4]) if RANK else Starved()
    result = await make_runner(None, {**shards(), "train": train}, after_step=stop).run()
    assert (result.stopped, result.steps, result.epoch) == (True, 1, 1)


@scenario
async def stop_after_an_epoch_stops_both(folder):
    stop = (lambda event: event.stop()) if RANK else None
    result = await make_runner(None, shards(), epochs=9, after_epoch=stop).run()
    assert (result.stopped, result.epoch) == (True, 1)


@scenario
async def cancelling_one_rank_ends_a_waiting_one(folder):
    stepped = asyncio.Event()

    async def note(event):
        stepped.set()

    train = batches([4, 4]) if RANK else Starved()
    task = asyncio.create_task(make_runner(None, {"train": train}, after_step=note).run())
    if RANK:
        await stepped.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    else:
        with pytest.raises(training.RankError, match="rank 1 was cancelled"):
            await task


@scenario
async def the_loop_runs_while_a_rank_waits_for_another(folder):
    """Rank 1 goes on only when a ticker on rank 0 has run during the wait."""
    signal = folder.with_suffix(".ticked")
    stepping = threading.Event()

    def step(model, batch):
        stepping.set()
        while RANK and not signal.exists():
            threading.Event().wait(0.01)
        return line.step(model, batch)

    task = asyncio.create_task(make_runner(make_trainer(step), shards(), epochs=1).run())
    if not RANK:
        await asyncio.to_thread(stepping.wait)
        for _ in range(10):
            await asyncio.sleep(0.01)
        assert not task.done()
        signal.touch()
    assert (await task).steps == 3


@scenario
async def resume_is_exact_with_each_ranks_own_rng_and_state(folder):
    async def run(name, epochs, seed=RANK):
        trainer, own, common = make_trainer(seed=seed), Total(), Total()

        def count(event):
            own.value = own.value + torch.rand(2).numpy()
            common.value = common.value + 1

        # Only rank 0 can see the folder.
        run_dir = folder / (f"{name}-unseen" if RANK else name)
        options = {"state": {"own": own, "common": common}, "after_step": count, "resume": True}
        runner = make_runner(trainer, shards(), epochs=epochs, run_dir=run_dir, **options)
        history = (await runner.run()).history
        return history, (trainer.model.state_dict(), own.value, common.value)

    await run("whole", 0, seed=RANK + 4)  # It completes no epoch, so the next starts afresh.
    whole = await run("whole", 4)
    await run("cut", 2)
    resumed = await run("cut", 4, seed=RANK + 2)
    assert resumed[0] == whole[0]
    assert_same(resumed[1], whole[1])
    assert sorted(path.name for path in folder.iterdir()) == ["cut", "whole"]
    (other,) = line.load(folder / "cut/checkpoint_last.pth")["ranks"]
    assert list(other["state"]) == ["own"]


@scenario
async def the_refusals_of_rank_0_reach_both(folder):
    await make_runner(None, shards(), run_dir=folder).run()
    with pytest.raises(training.RunFolderError, match="holds another run"):
        await make_runner(None, shards(), run_dir=folder).run()
    if not RANK:
        (folder / "checkpoint_last.pth").write_bytes(b"damaged")
    with pytest.raises(training.CheckpointError, match="damaged"):
        await make_runner(None, shards(), run_dir=folder, resume=True).run()
    assert line.read_failures(folder) == []


@scenario
async def a_loader_may_be_empty_on_one_rank_but_not_on_both(folder):
    assert (await make_runner(None, {"train": [[], batches([4])][RANK]}).run()).steps == 2
    with pytest.raises(training.SetupError, match="'valid' gave no batch on any rank"):
        await make_runner(None, {**shards(), "valid": []}).run()
    empty = line.Blocking([])
    empty.may_be_empty = True
    result = await make_runner(None, {**shards(), "valid": empty}).run()
    assert result.history[-1]["valid_Loss"] is None


@scenario
async def what_cannot_be_kept_in_step_is_refused(folder):
    with pytest.raises(training.SetupError, match=r"ranks differ in their model's 0\.weight"):
        await make_runner(make_trainer(width=8 + RANK), shards()).run()
    with pytest.raises(training.SetupError, match="ranks differ in their epochs"):
        await make_runner(None, shards(), epochs=1 + RANK).run()
    trainer = training.Trainer(nn.Linear(3, 1), None, line.step)
    with pytest.raises(training.SetupError, match="optimizer=None"):
        await make_runner(trainer, shards()).run()
    trainer.model.requires_grad_(False)
    assert (await make_runner(trainer, shards()).run()).epoch == 2


@scenario
async def a_batch_that_another_ranks_stop_undoes_goes_back_to_its_queue(folder):
    """Rank 0 has stepped on its second batch by the time that rank 1 stops."""
    table, seen = await queues.filled(100), queues.Seen()
    stepped = folder.with_suffix(".stepped")

    class Noting(list):
        def __iadd__(self, numbers):
            if RANK == 0 and 4 in numbers:
                stepped.touch()
            return super().__iadd__(numbers)

    async def stop(event):
        if RANK:
            await until(stepped.exists)
            event.stop()

    seen.numbers = Noting()
    result = await seen.runner(training.ReplayLoader(table, 4, batches=9), after_step=stop).run()
    assert (result.steps, len(seen.numbers)) == (1, [8, 4][RANK])
    assert await queues.rest_of(table) == list(range(4, 100))


@scenario
async def a_checkpoint_lists_each_ranks_rows_and_a_batch_skipped_for_another_has_ended(folder):
    table, seen = await queues.filled(30), queues.Seen()
    async with queues.reached(table, "table", folder.with_suffix(f".{RANK}")) as (_, loader):
        options = {"run_dir": folder, "fail_at": [None, 4][RANK], "max_failures": 1}
        with pytest.raises(training.SetupError, match="104 rows"):
            await seen.runner(loader(batches=13, ack="checkpoint"), **options).run()
        await seen.runner(loader(batches=3, ack="checkpoint"), **options).run()
        assert await queues.rest_of(table) == list(range(12, 30))
    listed = line.load(folder / "checkpoint_last.pth")["unacknowledged"]["jobs"]
    assert [len(ids) for ids in listed] == [12, 12]


@scenario
async def no_rank_takes_rollouts_while_another_publishes(folder):
    address = f"unix://{folder.parent / 'r'}"
    async with contextlib.AsyncExitStack() as stack:
        if not RANK:
            server = ReplayServer(address, {"jobs": (queue := rollouts.queue(max_lag=0))})
            await stack.enter_async_context(server)
            await server.publish("policy", 0)
            await rollouts.fill(queue, [1] * 8)
        client = await stack.enter_async_context(ReplayClient(address))
        seen = queues.Seen()

        async def publish(event):
            await asyncio.sleep(0.3)  # in which a rank that does not wait would take
            await rollouts.fill(queue, [await server.publish("policy", 0)] * 4, first=100)

        loader = training.ReplayLoader(client, 4, batches=2, table="jobs")
        await seen.runner(loader, after_step=None if RANK else publish).run()
        assert min(seen.numbers[4:]) >= 100
        if not RANK:
            await until(lambda: len(server.status()["clients"]) == 1)


@scenario
async def the_users_group_and_ddp_wrapper_are_used_and_kept(folder):
    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    plain = make_trainer(seed=RANK)
    trainer = training.Trainer(DistributedDataParallel(plain.model), plain.optimizer, line.step)
    rows = [{"x": x, "y": x.sum()} for x in batches([8])[0]["x"]]
    sampler = DistributedSampler(rows)
    loaders = {**shards(), "valid": DataLoader(rows, 2, sampler=sampler)}
    await make_runner(trainer, loaders, run_dir=folder).run()
    assert sampler.epoch == 2
    assert_alike(plain.model)
    saved = line.load(folder / "checkpoint_last.pth")["model_state_dict"]
    assert_same(saved, plain.model.state_dict())


@scenario
async def a_rank_that_dies_ends_a_waiting_one(folder):
    def die(event):
        if RANK:
            report(folder, None)
            os._exit(0)  # With any other status, torchrun itself would end rank 0.

    with pytest.raises(training.RankError, match="lost contact"):
        await make_runner(None, {"train": Starved()}, after_step=die).run()


def gloo_threads():
    names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    return [name for name in names if "gloo" in name]


def nothing_is_left():
    assert threading.active_count() == 1, threading.enumerate()
    assert dist.is_initialized() or not gloo_threads()


if __name__ == "__main__":
    play(SCENARIOS, Path(sys.argv[1]), nothing_is_left)
    dist.destroy_process_group()
