import asyncio
from contextlib import aclosing

import anyio
import psutil
import pytest

from tests.training.sources.timesplit.logs import (
    KINDS,
    dataset,
    ids_of,
    params,
    reading_threads,
    time_out,
    write,
)
from tests.waiting import until


class Held:
    """A converter whose own child passes the file on, and then hangs until it is let go."""

    def __init__(self, root):
        self._pid = root / "pid"
        self.gate = root / "gate"
        waiting = f"until [ -e {self.gate} ]; do sleep 0.02; done"
        self.command = f"sh -c 'echo $$ > {self._pid}; cat; {waiting}' | cat"

    def has_started(self):
        return self._pid.exists() and self._pid.read_text().endswith("\n")

    async def started(self):
        await until(self.has_started)

    def is_running(self):
        try:
            return psutil.Process(int(self._pid.read_text())).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


@pytest.fixture
def held(tmp_path):
    write(tmp_path, "0000", {"part-0": range(30_000)})
    return Held(tmp_path)


@pytest.fixture
def assert_ended(held):
    others = set(psutil.Process().children())

    async def check():
        assert not reading_threads()
        assert set(psutil.Process().children()) <= others
        await until(lambda: not held.is_running())  # It is killed, but not ours to wait for.

    return check


async def consume(logs):
    return await ids_of(await logs.load_dataset(params()))


async def test_cancelling_a_wait_leaves_no_thread(tmp_path):
    waiting = asyncio.create_task(dataset(tmp_path).load_dataset(params()))
    await until(reading_threads)
    waiting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiting
    assert not reading_threads()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["once", "repeatedly", "anyio"])
async def test_cancelling_a_read_ends_its_converter(tmp_path, held, assert_ended, kind, how):
    logs = dataset(tmp_path, data_converter=held.command, dataset_type=kind, batch_size=10**6)
    scope = anyio.CancelScope()

    async def scoped():
        with scope:
            await consume(logs)

    reading = asyncio.create_task(scoped())
    await held.started()
    (scope if how == "anyio" else reading).cancel()
    while how == "repeatedly" and reading.cancel():
        await asyncio.sleep(0)
    await asyncio.wait([reading])
    assert reading.cancelled() or scope.cancelled_caught
    await assert_ended()
    held.gate.touch()
    assert await consume(logs) == list(range(30_000))


async def test_a_timeout_covers_a_converter_that_hangs(tmp_path, held):
    logs = dataset(tmp_path, data_converter=held.command)
    message = await time_out(logs, params(), lambda _: held.has_started())
    assert "reading the files of the window of 5 minutes from 202601010000" in message
    assert not reading_threads()


@pytest.mark.parametrize("ending", ["release", "close"])
async def test_a_preload_ends_at_release_or_close(tmp_path, held, assert_ended, ending):
    logs = dataset(tmp_path, data_converter=held.command)
    assert await logs.preload_dataset(params())
    await held.started()
    await (logs.close() if ending == "close" else logs.release_dataset(params()))
    await assert_ended()
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_preload_survives_a_caller_that_gives_up(tmp_path, held):
    async with dataset(tmp_path, data_converter=held.command, batch_size=4096) as logs:
        assert await logs.preload_dataset(params())
        await held.started()
        with pytest.raises(TimeoutError, match="reading the files"):
            await logs.load_dataset(params(), timeout=0.01)
        assert held.is_running()
        held.gate.touch()
        assert await consume(logs) == list(range(30_000))


async def test_releasing_does_not_rob_a_caller_that_is_loading(tmp_path, held):
    logs = dataset(tmp_path, data_converter=held.command, batch_size=4096)
    reading = asyncio.create_task(consume(logs))
    await held.started()
    await logs.release_dataset(params())
    held.gate.touch()
    assert await reading == list(range(30_000))


@pytest.mark.parametrize("kind", KINDS)
async def test_closing_under_a_reader_is_an_error_not_a_short_window(
    tmp_path, held, assert_ended, kind
):
    async with dataset(tmp_path, data_converter=held.command, dataset_type=kind) as logs:
        reading = asyncio.create_task(consume(logs))
        await held.started()
    await assert_ended()
    with pytest.raises(RuntimeError, match="dataset was closed"):
        await reading


async def test_closing_a_streaming_pass_ends_its_converter(tmp_path, held, assert_ended):
    logs = dataset(tmp_path, data_converter=held.command, dataset_type="QueueDataset")
    async with aclosing(aiter(await logs.load_dataset(params()))) as batches:
        await anext(batches)
        assert held.is_running()
    await assert_ended()


async def test_breaking_out_of_a_streaming_pass_ends_it_too(tmp_path, held, assert_ended):
    logs = dataset(tmp_path, data_converter=held.command, dataset_type="QueueDataset")
    async for _ in await logs.load_dataset(params()):
        break
    await until(lambda: not reading_threads())
    await assert_ended()


async def test_other_tasks_run_between_batches_held_in_memory(tmp_path):
    write(tmp_path, "0000", {"part-0": range(12)})
    turns = []
    async for _ in await dataset(tmp_path).load_dataset(params()):
        turns.append("batch")
        asyncio.get_running_loop().call_soon(turns.append, "other")
    assert turns == ["batch", "other"] * 3
