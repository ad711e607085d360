"""`ack="checkpoint"`: each row is in the final state once. `test_ledger.py` adds real kills."""

import functools

import numpy as np
import pytest
import torch

import aionet
import rbcore
import training
from rbcore._internal import Holder
from rbcore.service import ReplayClient, ReplayServer, Table
from tests.proxy import CuttingProxy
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
from training._epochs import saving

from_each_source = pytest.mark.parametrize("kind", KINDS)


def saved(folder):
    return torch.load(folder / "run/checkpoint_last.pth", weights_only=True)


async def run(folder, loader, seen=None, **options):
    """Run two epochs of three batches, or what is left of them, and return the rows seen."""
    seen = seen or Seen()
    loader = loader(batches=3, ack="checkpoint")
    await seen.runner(loader, epochs=2, run_dir=folder / "run", resume=True, **options).run()
    return seen.numbers


@from_each_source
async def test_rows_stay_until_a_checkpoint_lists_them(tmp_path, kind):
    table, sizes = await filled(30), []
    async with reached(table, kind, tmp_path / "server") as (server, loader):

        async def after_epoch(event):
            sizes.append((len(table), taken(server)))

        assert await run(tmp_path, loader, after_epoch=after_epoch) == list(range(24))
        assert await rest_of(table) == list(range(24, 30))
    assert sizes == [(30, 12), (18, 12)]
    assert [len(ids) for ids in saved(tmp_path)["unacknowledged"]["jobs"]] == [12]


@from_each_source
async def test_a_failure_gives_back_every_row_since_the_checkpoint(tmp_path, kind):
    table = await filled(30)
    async with reached(table, kind, tmp_path / "server") as (_, loader):
        with pytest.raises(ArithmeticError):
            await run(tmp_path, loader, fail_at=20)
        assert await rest_of(table) == list(range(12, 30))
        assert await run(tmp_path, loader) == list(range(24))


async def test_a_stop_saves_and_acknowledges_the_short_epoch(tmp_path):
    table = await filled(30)
    async with reached(table, "client", tmp_path / "server") as (_, loader):
        numbers = await run(
            tmp_path,
            loader,
            fail_at=0,
            max_failures=1,
            after_step=lambda event: event.stop(),
        )
        assert numbers == saved(tmp_path)["state"]["seen"]["numbers"] == [4, 5, 6, 7]
        assert await rest_of(table) == list(range(8, 30))


@from_each_source
@pytest.mark.parametrize("is_written", [False, True])
async def test_rows_that_may_be_in_a_checkpoint_are_kept_for_the_resume(
    tmp_path, kind, is_written, monkeypatch
):
    table, write = await filled(30), saving.write_checkpoint

    def failing(path, contents):
        if is_written or not contents["epoch"]:
            write(path, contents)
        if contents["epoch"]:
            raise OSError("the folder could not be synced")

    async with reached(table, kind, tmp_path / "server") as (server, loader):
        with monkeypatch.context() as patch:
            patch.setattr(saving, "write_checkpoint", failing)
            with pytest.raises(OSError, match="synced"):
                await run(tmp_path, loader)
        assert (len(table), taken(server)) == (30, 12)
        assert await run(tmp_path, loader) == list(range(24))
        assert await rest_of(table) == list(range(24, 30))


@pytest.mark.parametrize(("before", "after"), [("table", "client"), ("client", "table")])
async def test_a_resume_acknowledges_what_its_checkpoint_lists(
    tmp_path, before, after, monkeypatch
):
    async def fail(*_):
        raise OSError("killed")

    async with reached(await filled(30), before, tmp_path / "server") as (_, loader):
        with monkeypatch.context() as patch:
            patch.setattr(Holder, "ack", fail)
            with pytest.raises(OSError, match="killed"):
                await run(tmp_path, loader)
    table = queue()
    async with reached(table, after, tmp_path / "server") as (_, loader):
        assert await run(tmp_path, loader) == list(range(24))
        assert await rest_of(table) == list(range(24, 30))


async def test_a_resume_on_another_table_removes_none_of_its_rows(tmp_path):
    for folder in ("first", "second"):
        table = await filled(30)
        async with reached(table, "table", tmp_path / folder) as (_, loader):
            await run(tmp_path, loader)
    assert await rest_of(table) == list(range(30))


@pytest.mark.parametrize("at_step", [4, 6])
async def test_lost_leases_end_the_run_and_the_resume_is_exact(tmp_path, at_step):
    """After step 6 only the checkpoint is left to notice."""
    table, seen = await filled(30), Seen()
    options = {"snapshot_dir": tmp_path / "server", "journal": True, "peer_timeout": 1}
    async with ReplayServer(LOOPBACK, {"jobs": table}, **options) as server:

        async def cut_off(event):
            if event.step == at_step:
                proxy.target = LOOPBACK  # where nobody listens
                await proxy.cut_all()
                await until(lambda: not taken(server))
                proxy.target = server.address

        async def cut_off_run():
            async with ReplayClient(proxy.address) as client:
                loader = functools.partial(training.ReplayLoader, client, 4, table="jobs")
                await run(tmp_path, loader, seen, after_step=cut_off, prefetch=0)

        async with CuttingProxy(server.address, cuts=0, max_bytes=None) as proxy:
            with pytest.raises(aionet.PeerLost):
                await cut_off_run()
        assert seen.numbers == list(range(4 * at_step))
        assert saved(tmp_path)["epoch"] == 1
        loader = functools.partial(training.ReplayLoader, table, 4)
        assert await run(tmp_path, loader) == list(range(24))


async def test_no_step_follows_a_known_loss_of_leases(tmp_path, monkeypatch):
    def lost(_):
        raise aionet.PeerLost("the leases are lost")

    seen = Seen()
    async with reached(await filled(30), "table", tmp_path / "server") as (server, loader):

        async def lose(event):
            await until(lambda: taken(server) == 12)
            monkeypatch.setattr(Holder, "check", lost)

        with pytest.raises(aionet.PeerLost):
            await run(tmp_path, loader, seen, after_step=lose, max_failures=5)
    assert seen.numbers == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("make_table", "journal", "words"),
    [
        (lambda: Table(rbcore.ReplayBuffer(100)), True, "limiter is a Queue"),
        (queue, False, "journal=True"),
        (lambda: queue(lease=60), True, "lease=60"),
        (lambda: queue(11), True, "12 rows.*holds 11"),
    ],
)
async def test_a_table_that_cannot_keep_the_promise_is_refused(
    tmp_path, make_table, journal, words
):
    async with reached(make_table(), "client", tmp_path / "s" if journal else None) as (_, loader):
        with pytest.raises(training.SetupError, match=words):
            await run(tmp_path, loader)
    assert not (tmp_path / "run").exists()


async def test_loaders_that_share_a_queue_need_room_together(tmp_path):
    table, seen = await filled(12, size=12), Seen()
    async with reached(table, "table", tmp_path / "server") as (_, loader):
        two, one = (loader(batches=count, ack="checkpoint") for count in (2, 1))
        with pytest.raises(training.SetupError, match="16 rows"):
            await seen.runner({"train": two, "valid": two}, run_dir=tmp_path / "run").run()
        await seen.runner({"train": two, "valid": one}, run_dir=tmp_path / "run").run()
    assert (seen.numbers, len(table)) == (list(range(12)), 0)


async def test_a_use_without_checkpoints_is_refused():
    loader = training.ReplayLoader(queue(), 4, batches=1, ack="checkpoint")
    with pytest.raises(training.SetupError, match="run_dir"):
        await Seen().runner(loader).run()
    with pytest.raises(training.SetupError, match="EpochRunner"):
        await anext(aiter(loader))
    with pytest.raises(training.SetupError, match="EpochRunner"):
        iter(loader)
    with pytest.raises(training.SetupError, match="Table or a client"):
        training.ReplayLoader(rbcore.ReplayBuffer(4), 4, batches=1, ack="checkpoint")
    with pytest.raises(training.SetupError, match="not 'epoch'"):
        training.ReplayLoader(queue(), 4, batches=1, ack="epoch")


@from_each_source
async def test_step_checkpoints_and_a_suspend_acknowledge_too(tmp_path, kind):
    table, sizes = await filled(40, size=40), []
    async with reached(table, kind, tmp_path / "server") as (_, loader):

        async def after_step(event):
            sizes.append(len(table))
            if event.step == 5:
                runner.suspend()

        # The queue could not hold an epoch, but it holds the rows between two checkpoints.
        for left in (20, 0):
            runner = (seen := Seen()).runner(
                loader(batches=12, ack="checkpoint"),
                run_dir=tmp_path / "run",
                resume=True,
                checkpoint_every_steps=2,
                after_step=after_step,
            )
            assert (await runner.run()).suspended == bool(left)
            assert len(await rest_of(table)) == left
            await table.extend({"n": np.arange(40, 48)})
    assert seen.numbers == list(range(48))
    assert sizes[:5] == [40, 40, 32, 32, 24]
