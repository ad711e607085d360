"""Checkpoints from within an epoch. `test_kill.py` adds real signals."""

import asyncio
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import training
from tests.training import line
from tests.training.preempted_runs import Rows

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-format-2"

# torchdata calls a function that torch has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


class Counting:
    """Gives the numbers 0 to 7, from where its state says."""

    def __init__(self):
        self.place = self.asked = 0

    def __iter__(self):
        while self.place < 8:
            self.place += 1
            yield {**line.batches([4], seed=self.place)[0], "n": self.place - 1}
        self.place = 0

    def state_dict(self):
        self.asked += 1
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class CountingAsync(Counting):
    async def __aiter__(self):
        for batch in self:
            await asyncio.sleep(0)
            yield batch


def own_generator():
    return DataLoader(Rows(30), 4, shuffle=True, generator=torch.Generator().manual_seed(1))


LOADERS = {
    "list": lambda: line.batches([4, 5, 6, 3, 4, 5, 6, 3]),
    "blocking": lambda: line.Blocking(line.batches([4] * 8)),
    "async": lambda: line.Awaited(line.batches([4] * 8)),
    "shuffled": lambda: DataLoader(Rows(30), 4, shuffle=True),
    "own generator": own_generator,
    "torchdata": lambda: StatefulDataLoader(Rows(30), 4, shuffle=True),
    "counting": Counting,
    "counting async": CountingAsync,
}


def build(folder, loader, *, at_call=None, seed=0, accumulate=1, register=False, **options):
    """`at_call` counts the calls of the step, in training and in evaluation."""
    calls = []

    def step(model, batch):
        calls.append(batch)
        if len(calls) == at_call:
            runner.suspend()
        return line.step(model, batch)

    runner = line.make_runner(
        line.make_trainer(step, seed=seed, accumulate=accumulate),
        {"train": loader, "valid": DataLoader(Rows(9), 3, collate_fn=lambda r: default_collate(r))},
        **{"run_dir": folder, "resume": True, "progress": False, **options},
        state={"loader": loader} if register else None,
    )
    return runner


@pytest.mark.parametrize(
    ("kind", "register"),
    [*((kind, False) for kind in LOADERS), *((kind, True) for kind in list(LOADERS)[-3:])],
)
@pytest.mark.parametrize("accumulate", [1, 3])
async def test_a_suspend_at_every_batch_changes_no_bit(tmp_path, kind, register, accumulate):
    async def live(folder, seed, at_call=None):
        torch.manual_seed(seed)  # torchdata draws its sampler's seed as it is made.
        options = {"accumulate": accumulate, "register": register, "at_call": at_call}
        return await build(tmp_path / folder, LOADERS[kind](), seed=seed, **options).run()

    await live("unbroken", 0)
    lives = 0
    while (await live("run", lives, at_call=1)).suspended:
        lives += 1
    assert lives >= 2 * (8 // accumulate + 3)
    line.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


async def test_the_checkpoint_has_format_2_and_its_folder_is_never_started_afresh(tmp_path):
    result = await build(tmp_path, LOADERS["list"](), at_call=3).run()
    assert (result.suspended, result.stopped, result.epoch, result.steps) == (True, False, 0, 3)
    saved, before = line.load(tmp_path / "checkpoint_last.pth"), line.contents(tmp_path)
    assert (saved["format"], saved["epoch"]) == (2, 0)
    with pytest.raises(training.RunFolderError, match="resume=True"):
        await build(tmp_path, LOADERS["list"](), resume=False).run()
    assert line.contents(tmp_path) == before
    assert not (await build(tmp_path, LOADERS["list"]()).run()).suspended
    assert line.load(tmp_path / "checkpoint_last.pth")["format"] == 1


async def test_a_failure_goes_back_to_the_last_step_checkpoint(tmp_path):
    await build(tmp_path / "unbroken", LOADERS["shuffled"]()).run()
    options = {"checkpoint_every_steps": 3, "after_step": line.at_step(14, lambda: 1 / 0)}
    with pytest.raises(ZeroDivisionError):
        await build(tmp_path / "run", LOADERS["shuffled"](), **options).run()
    steps = []
    await build(tmp_path / "run", LOADERS["shuffled"](), seed=1, after_step=steps.append).run()
    assert [event.step for event in steps] == [13, 14, 15, 16]
    line.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("accumulate", [1, 2])
async def test_it_ends_a_wait_for_a_batch_and_an_unfinished_group_is_done_again(
    tmp_path, accumulate
):
    class Stalling(line.Awaited):
        async def __aiter__(self):
            for batch in self.items[:3]:
                yield batch
            asyncio.get_running_loop().call_later(0.2, runner.suspend)
            await asyncio.Event().wait()

    options = {"accumulate": accumulate, "prefetch": 0}
    await build(tmp_path / "unbroken", LOADERS["async"](), **options).run()
    runner = build(tmp_path / "run", Stalling(line.batches([4] * 8)), **options)
    result = await runner.run()
    assert (result.suspended, result.steps) == (True, 3 // accumulate)
    await build(tmp_path / "run", LOADERS["async"](), seed=1, **options).run()
    line.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("wrap", [list, line.Blocking, line.Awaited])
async def test_a_loader_that_has_become_shorter_changes_no_file(tmp_path, wrap):
    await build(tmp_path, wrap(line.batches([4] * 8)), at_call=5).run()
    before = line.contents(tmp_path)
    with pytest.raises(training.CheckpointError, match="'train' has 4 batches"):
        await build(tmp_path, wrap(line.batches([4] * 4))).run()
    assert line.contents(tmp_path) == before


async def test_a_loader_that_has_become_longer_is_warned_of(tmp_path):
    await build(tmp_path, line.batches([4] * 8), at_call=5).run()
    with pytest.warns(UserWarning, match="had 8 batches, and has 16"):
        await build(tmp_path, line.batches([2] * 16)).run()


async def test_an_unregistered_loader_is_asked_for_its_state_only_within_epochs(tmp_path):
    await build(tmp_path, loader := Counting()).run()
    assert loader.asked == 0


@pytest.mark.parametrize("kind", [Counting, CountingAsync])
async def test_a_registered_loader_loses_no_batch_to_a_stop(tmp_path, kind):
    seen = []

    def watch(event):
        seen.append(event.batch["n"])
        if event.step == 3:
            event.stop()

    for _ in range(2):
        await build(tmp_path, kind(), register=True, after_step=watch).run()
    assert seen == list(range(8))


async def test_a_suspend_without_a_folder_warns():
    runner = line.make_runner(after_step=lambda _: runner.suspend())
    with pytest.warns(UserWarning, match="nothing is saved"):
        assert (await runner.run()).steps == 1


async def test_the_same_runner_goes_on_after_a_suspend(tmp_path):
    await build(tmp_path / "unbroken", LOADERS["shuffled"]()).run()
    runner = build(tmp_path / "run", LOADERS["shuffled"](), at_call=4)
    assert (await runner.run()).suspended
    assert not (await runner.run()).suspended
    line.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def stored(folder, **options):
    """The stored run had seed 0, and was suspended after step 5. Never write it again."""
    torch.manual_seed(options.pop("seed"))
    model = torch.nn.Linear(1, 1)

    def step(model, x):
        return {"loss": (model(x[:, None]).squeeze(1) - 2 * x - torch.rand(())).square().mean()}

    trainer = training.Trainer(model, torch.optim.Adam(model.parameters(), 0.1), step, accumulate=2)
    loaders = {"train": DataLoader(torch.linspace(-1, 1, 14), 2, shuffle=True)}
    return line.make_runner(trainer, loaders, run_dir=folder, resume=True, **options)


async def test_the_stored_checkpoint_of_format_2_resumes(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    assert line.load(folder / "checkpoint_last.pth")["format"] == 2
    resumed = await stored(folder, seed=1).run()
    unbroken = await stored(tmp_path / "unbroken", seed=0).run()
    assert resumed.steps == 8
    assert resumed.history == [pytest.approx(row, rel=1e-5) for row in unbroken.history]
