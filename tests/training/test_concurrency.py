import asyncio
import threading

import anyio
import pytest
import torch

import training
from tests.training.line import Awaited, Blocking, batches, load, make_runner, make_trainer, step
from tests.waiting import PATIENCE, until


@pytest.fixture(autouse=True)
async def nothing_is_left_behind():
    threads = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= threads
    assert asyncio.all_tasks() == {asyncio.current_task()}


class Gate:
    """Holds up a thread until the event loop opens it, which a blocked loop could not do."""

    def __init__(self):
        self._loop = asyncio.get_running_loop()
        self.reached = asyncio.Event()
        self.opened = threading.Event()

    def hold(self):
        self._loop.call_soon_threadsafe(self.reached.set)
        assert self.opened.wait(PATIENCE)


class Starved:
    """An async loader that waits for ever after its first batches."""

    def __init__(self, count):
        self.count = count
        self.waiting = asyncio.Event()
        self.closed = False

    async def __aiter__(self):
        try:
            for batch in batches([4] * self.count):
                yield batch
            self.waiting.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            self.closed = True


def gated_runner(gate, place, **options):
    """A runner that stops at the gate in epoch 2, in a step, a loader or a checkpoint."""

    class Parts:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def visit(self, here):
            if here == place and self.epoch == 2:
                gate.hold()

        def __iter__(self):
            self.visit("loader")
            yield from batches([4, 4])

        def step(self, model, batch):
            self.visit("step")
            return step(model, batch)

        def state_dict(self):
            self.visit("checkpoint")
            return {}

        def load_state_dict(self, state):
            pass

    parts = Parts()
    trainer = make_trainer(parts.step)
    return make_runner(trainer, {"train": parts}, epochs=3, state={"parts": parts}, **options)


@pytest.mark.parametrize("place", ["step", "loader", "checkpoint"])
async def test_the_loop_runs_while_the_run_is_busy(tmp_path, place):
    gate = Gate()
    run = asyncio.create_task(gated_runner(gate, place, run_dir=tmp_path).run())
    await gate.reached.wait()
    gate.opened.set()
    assert (await run).epoch == 3


@pytest.mark.parametrize("place", ["step", "loader", "checkpoint"])
@pytest.mark.parametrize("how", ["task", "timeout", "anyio"])
async def test_cancelling_waits_for_the_work_in_flight(tmp_path, how, place):
    gate = Gate()
    runner = gated_runner(gate, place, run_dir=tmp_path)
    scope, deadline = anyio.CancelScope(), asyncio.timeout(None)

    async def guarded():
        with scope:
            async with deadline:
                await runner.run()

    task = asyncio.create_task(guarded())
    await gate.reached.wait()
    if how == "timeout":
        deadline.reschedule(0)
    for _ in range(20):
        {"task": task.cancel, "anyio": scope.cancel, "timeout": lambda: None}[how]()
        await asyncio.sleep(0)
    assert not task.done()
    gate.opened.set()
    (outcome,) = await asyncio.gather(task, return_exceptions=True)

    expected = {"task": asyncio.CancelledError, "timeout": TimeoutError, "anyio": type(None)}
    assert isinstance(outcome, expected[how])
    assert load(tmp_path / "checkpoint_last.pth")["epoch"] == (2 if place == "checkpoint" else 1)
    assert (tmp_path / "errors.jsonl").read_text() == ""
    resumed = await gated_runner(gate, None, run_dir=tmp_path, resume=True).run()
    assert (resumed.epoch, resumed.steps) == (3, 6)


async def test_cancelling_ends_the_wait_for_a_batch():
    loader = Starved(1)
    task = asyncio.create_task(make_runner(loaders={"train": loader}).run())
    await loader.waiting.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert loader.closed


async def test_cancelling_cancels_an_async_callback():
    waiting = asyncio.Event()

    async def for_ever(event):
        waiting.set()
        await asyncio.Event().wait()

    loader = Awaited(batches([4] * 9))
    task = asyncio.create_task(make_runner(loaders={"train": loader}, after_step=for_ever).run())
    await waiting.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert loader.open == 0


@pytest.mark.parametrize("turns", range(1, 200, 22))
async def test_a_run_can_be_cancelled_at_any_moment(turns):
    async def after_step(event):
        await asyncio.sleep(0)

    loaders = {"train": Awaited(batches([4, 4])), "valid": Blocking(batches([4]))}
    task = asyncio.create_task(
        make_runner(None, loaders, epochs=10**9, after_step=after_step).run()
    )
    for _ in range(turns):
        await asyncio.sleep(0 if turns < 100 else 1e-4)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert [loader.open for loader in loaders.values()] == [0, 0]


@pytest.mark.parametrize("count", [0, 2])
async def test_stop_ends_the_wait_for_a_batch(count):
    loader, stepped = Starved(count), asyncio.Semaphore(0)

    async def after_step(event):
        stepped.release()

    runner = make_runner(loaders={"train": loader}, after_step=after_step)
    task = asyncio.create_task(runner.run())
    await loader.waiting.wait()
    for _ in range(count):
        await stepped.acquire()
    runner.stop()
    result = await task
    assert (result.steps, len(result.history), result.stopped) == (count, min(count, 1), True)
    assert loader.closed


@pytest.mark.parametrize("prefetch", [0, 1, 2, 5])
@pytest.mark.parametrize("kind", [Blocking, Awaited])
async def test_prefetch_is_bounded_and_stays_within_the_epoch(kind, prefetch):
    loader = kind(batches([4] * 12))

    async def after_step(event):
        if event.step == 1:
            await until(lambda: loader.made >= 1 + prefetch)
        assert loader.made <= min(event.step + prefetch, 12 * event.epoch)

    runner = make_runner(loaders={"train": loader}, prefetch=prefetch, after_step=after_step)
    assert (await runner.run()).steps == 24


async def test_evaluation_does_not_switch_off_gradients_on_the_loop():
    seen = []

    class Watching:
        async def __aiter__(self):
            seen.append(torch.is_grad_enabled())
            yield batches([4])[0]

    await make_runner(loaders={"train": batches([4]), "valid": Watching()}).run()
    assert seen == [True, True]


async def test_a_folder_has_one_writer_and_a_runner_one_run(tmp_path):
    gate = Gate()
    runner = gated_runner(gate, "step", run_dir=tmp_path)
    first = asyncio.create_task(runner.run())
    await gate.reached.wait()
    with pytest.raises(training.RunFolderError, match="in use"):
        await make_runner(run_dir=tmp_path, resume=True).run()
    with pytest.raises(RuntimeError, match="running already"):
        await runner.run()
    gate.opened.set()
    assert (await first).epoch == 3
