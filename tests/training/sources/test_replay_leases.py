"""`ReplayLoader` on a `Queue`, with `ack="step"`: no row is lost, however the run ends."""

import asyncio
import signal
import sys

import numpy as np
import pytest

import rbcore
import training
from rbcore._internal import Holder
from rbcore.service import ReplayServer, Table
from tests.training.sources.queues import (
    KINDS,
    LOOPBACK,
    Seen,
    filled,
    queue,
    reached,
    rest_of,
    taken,
)
from tests.waiting import until
from training.sources._replay import courier

from_each_source = pytest.mark.parametrize("kind", KINDS)

KILLED = """
import asyncio, os, sys, training
from rbcore.service import ReplayClient
from tests.training.sources.queues import Seen

async def main():
    seen = Seen()
    def after_step(event):
        if event.step == 2:
            print(*seen.numbers, flush=True)
            seen.numbers = Fatal()
    class Fatal:
        def __iadd__(self, _):
            os.kill(os.getpid(), 9)
    async with ReplayClient(sys.argv[1]) as client:
        loader = training.ReplayLoader(client, 4, batches=10, table="jobs")
        await seen.runner(loader, after_step=after_step).run()

asyncio.run(main())
"""


@from_each_source
async def test_a_stop_gives_back_the_prefetched_rows(kind):
    table, seen = await filled(100), Seen()
    async with reached(table, kind) as (server, loader):

        async def stop(event):
            if event.step == 4:
                await until(lambda: len(table) == 84 and taken(server) > 0)
                event.stop()

        await seen.runner(loader(batches=20), after_step=stop).run()
        assert seen.numbers + await rest_of(table) == list(range(100))
    assert len(seen.numbers) == 16


@from_each_source
@pytest.mark.parametrize("evaluating", [False, True])
async def test_a_failure_gives_back_its_batch_and_those_after_it(kind, evaluating):
    table, seen = await filled(100), Seen()
    async with reached(table, kind) as (_, loader):
        loaders = {"train": loader(batches=1 if evaluating else 20), "valid": loader(batches=20)}
        with pytest.raises(ArithmeticError):
            await seen.runner(loaders, fail_at=12).run()
        assert (seen.numbers, await rest_of(table)) == (list(range(12)), list(range(12, 100)))


@from_each_source
async def test_a_skipped_batch_is_acknowledged(kind):
    table, seen = await filled(24), Seen()
    async with reached(table, kind) as (_, loader):
        await seen.runner(loader(batches=5), fail_at=4, max_failures=1).run()
        assert await rest_of(table) == [20, 21, 22, 23]
    assert seen.numbers == [0, 1, 2, 3, *range(8, 20)]


@from_each_source
async def test_repeated_cancellation_gives_back_the_prefetched_rows(kind):
    table, seen = await filled(100), Seen()
    async with reached(table, kind) as (server, loader):
        runner = seen.runner(loader(batches=20), after_step=lambda _: asyncio.Event().wait())
        run = asyncio.create_task(runner.run())
        await until(lambda: len(table) == 96 and taken(server) == 8)
        await until(lambda: not run.cancel())
        assert run.cancelled()
        assert seen.numbers + await rest_of(table) == list(range(100))


@from_each_source
async def test_rows_are_acknowledged_while_the_next_take_waits(kind):
    """The writer sends a batch only when the queue is empty."""
    table, seen = queue(16), Seen()
    async with reached(table, kind) as (_, loader):
        run = asyncio.create_task(seen.runner(loader(batches=5), epochs=2).run())
        for start in range(0, 40, 4):
            await table.extend({"n": np.arange(start, start + 4)})
            await until(lambda: len(table) == 0)
        await run
    assert seen.numbers == list(range(40))


@pytest.mark.parametrize(("size", "acked"), [(15, 0), (16, 12)])
async def test_a_queue_that_is_too_small_is_sampled(size, acked, caplog):
    table, seen = await filled(12, size), Seen()
    async with reached(table, "client") as (server, loader):
        await seen.runner(loader(batches=3), prefetch=2).run()
        assert server.status()["tables"]["jobs"]["rows_acked"] == acked
    assert seen.numbers == list(range(12))
    assert ("too small" in caplog.text) == (not acked)


async def test_a_loader_that_the_runner_does_not_iterate_itself_samples():
    class Wrapper:
        def __init__(self, loader):
            self.loader = loader

        def __getattr__(self, name):
            return getattr(self.loader, name)

        async def __aiter__(self):
            async for batch in self.loader:
                yield {"n": -batch["n"]}

    class Subclass(training.ReplayLoader):
        async def __aiter__(self):
            async for batch in super().__aiter__():
                yield {"n": -batch["n"]}

    table, seen = await filled(12), Seen()
    plain = training.ReplayLoader(table, 4, batches=1)
    await seen.runner({"a": Wrapper(plain), "b": Subclass(table, 4, batches=1)}).run()
    assert seen.numbers == [-number for number in range(8)]
    assert [batch["n"].tolist() async for batch in plain] == [[8, 9, 10, 11]]
    assert len(table) == 0


async def test_a_server_that_does_not_answer_cannot_hold_a_cancelled_run(monkeypatch, caplog):
    monkeypatch.setattr(courier, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(Holder, "ack", lambda *_: asyncio.Event().wait())
    loader, seen = training.ReplayLoader(await filled(4), 4, batches=2), Seen()
    run = asyncio.create_task(seen.runner(loader).run())
    await until(lambda: seen.numbers)
    run.cancel()
    await asyncio.wait([run])
    assert run.cancelled()
    assert "may stay taken" in caplog.text
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_an_ack_that_fails_ends_the_run(monkeypatch):
    async def fail(*_):
        raise OSError("disk full")

    monkeypatch.setattr(Holder, "ack", fail)
    with pytest.raises(OSError, match="disk full"):
        await Seen().runner(training.ReplayLoader(await filled(4), 4, batches=1)).run()


async def test_a_learner_that_is_killed_in_its_third_step_loses_no_row():
    table = await filled(40)
    async with ReplayServer(LOOPBACK, {"jobs": table}, peer_timeout=2) as server:
        learner = await asyncio.create_subprocess_exec(
            sys.executable, "-c", KILLED, server.address, stdout=asyncio.subprocess.PIPE
        )
        before = list(map(int, (await learner.communicate())[0].split()))
        assert (learner.returncode, before) == (-signal.SIGKILL, list(range(8)))
        await until(lambda: not server.status()["clients"])
        seen = Seen()
        await seen.runner(training.ReplayLoader(table, 4, batches=len(table) // 4)).run()
    assert seen.numbers[-32:] == list(range(8, 40))


@pytest.mark.parametrize("ending", ["stop", "cancel"])
@pytest.mark.parametrize("is_queue", [False, True])
async def test_a_run_that_a_blocking_client_starves_can_be_ended(ending, is_queue):
    table = queue() if is_queue else Table(rbcore.ReplayBuffer(100))
    async with reached(table, "blocking") as (server, loader):
        runner = Seen().runner(loader(batches=10))
        run = asyncio.create_task(runner.run())
        await until(lambda: server.status()["tables"]["jobs"]["waiting_samplers"])
        (runner.stop if ending == "stop" else run.cancel)()
        await asyncio.wait([run])
    assert run.cancelled() if ending == "cancel" else run.result().stopped


async def test_a_blocking_client_is_sampled_just_before_each_step(monkeypatch):
    table, draws, sample = Table(rbcore.ReplayBuffer(100)), [], Holder.sample
    await table.extend({"n": np.arange(10)})
    seen = Seen()

    def counted(*arguments):
        draws.append(len(seen.numbers))
        return sample(*arguments)

    monkeypatch.setattr(Holder, "sample", counted)
    async with reached(table, "blocking") as (_, loader):
        await seen.runner(loader(batches=3), epochs=2, prefetch=8).run()
        assert draws == [0, 4, 8, 12, 16, 20]
        assert len(await asyncio.to_thread(list, loader(batches=3))) == 3
        assert len([batch async for batch in loader(batches=3)]) == 3
