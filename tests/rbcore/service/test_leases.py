"""Taking, acknowledging and releasing a queue's rows, and draws that wait for word of arrival."""

import asyncio
import contextlib
import functools
import random
import signal

import numpy as np
import pytest

import aionet
import rbcore
from aionet._internal import LoopThread
from rbcore.service import BlockingReplayClient, Queue, ReplayClient, ReplayServer, Table
from tests.proxy import CuttingProxy
from tests.rbcore.service.rig import (
    LOOPBACK,
    all_rows,
    cancel,
    numbers,
    queue_of,
    served,
    step,
    table_of,
)
from tests.waiting import until, wait_until


@contextlib.asynccontextmanager
async def caller(way, table, server):
    """A function that makes a call by its name, on the table or through a client."""
    if way == "local":
        yield lambda name, *args, **options: getattr(table, name)(*args, **options)
    elif way == "async":
        async with ReplayClient(server.address, name=way) as client:
            yield lambda name, *args, **options: getattr(client, name)("t", *args, **options)
    else:
        client = BlockingReplayClient(server.address, name=way)
        await asyncio.to_thread(client.__enter__)
        try:
            yield lambda name, *args, **options: asyncio.to_thread(
                getattr(client, name), "t", *args, **options
            )
        finally:
            await asyncio.to_thread(client.__exit__, None, None, None)


each_way = pytest.mark.parametrize("way", ["local", "async", "blocking"])


def status_of(server):
    return server.status()["tables"]["t"]


@each_way
async def test_taken_rows_stay_for_their_holder_until_acknowledged_or_released(way):
    table = queue_of(6)
    async with served(table) as (server, other), caller(way, table, server) as call:
        ids = await table.extend(numbers(0, 6))
        batch = await call("take", 4)
        assert (batch["n"].tolist(), batch.ids.tolist()) == ([0, 1, 2, 3], ids[:4].tolist())
        assert (len(table), status_of(server)["rows_taken"]) == (6, {way: 4})
        with pytest.raises(TimeoutError, match="4 are taken"):
            await other.take("t", 3, timeout=0)
        with pytest.raises(TimeoutError):
            await table.add({"n": 6}, timeout=0)
        await other.release("t", ids)  # which it does not hold
        assert await call("release", ids[[3, 1]]) is None
        assert await other.ack("t", ids[:1]) is None
        await call("ack", ids[[0, 2]])
        await call("release", ids[:1])
        status = status_of(server)
        assert (status["rows_taken"], status["rows_acked"], status["stale_updates"]) == ({}, 2, 2)
        assert (await call("take", 4)).ids.tolist() == ids[[1, 3, 4, 5]].tolist()


@each_way
@pytest.mark.parametrize("name", ["take", "ack", "release"])
async def test_a_table_that_is_no_queue_refuses_leases(way, name):
    table = table_of()
    async with served(table) as (server, _), caller(way, table, server) as call:
        ids = await table.extend(numbers(0, 2))
        with pytest.raises(ValueError, match=rf"{name} needs .* Queue.* MinSize.*limiter=Queue"):
            await call(name, 1 if name == "take" else ids)
        assert len(table) == 2


@pytest.mark.parametrize("lease", [0, -1, float("inf"), "5"])
def test_a_lease_is_a_positive_number_of_seconds(lease):
    with pytest.raises((TypeError, ValueError), match="lease"):
        Queue(lease=lease)


@each_way
async def test_rows_go_back_when_their_lease_is_up_and_can_still_be_acknowledged(way):
    table = queue_of(lease=0.02)
    async with served(table) as (server, other), caller(way, table, server) as call:
        await table.extend(numbers(0, 2))
        first = await call("take", 2)
        assert (await other.take("t", 2)).ids.tolist() == first.ids.tolist()
        await call("ack", first.ids)
        assert (len(table), status_of(server)["rows_taken"]) == (0, {})


@pytest.mark.parametrize("error", [None, KeyError])
async def test_rows_go_back_in_order_when_their_holder_leaves(error):
    table = queue_of()
    async with served(table) as (server, other):
        await table.extend(numbers(0, 6))
        with contextlib.suppress(KeyError):
            async with ReplayClient(server.address) as client:
                await client.take("t", 2)
                await other.take("t", 1)
                await client.take("t", 2)
                if error:
                    raise error
        assert (await table.take(5))["n"].tolist() == [0, 1, 3, 4, 5]


async def test_a_new_client_takes_over_a_name_that_is_long_away_and_its_rows_go_back(monkeypatch):
    monkeypatch.setattr("rbcore.service._server.server._TAKEOVER_SECONDS", 0.2)
    table, lost = queue_of(), []
    await table.extend(numbers(0, 2))
    async with (
        ReplayServer(LOOPBACK, {"t": table}, on_peer_lost=lost.append, peer_timeout=1e6) as server,
        CuttingProxy(server.address, cuts=0, max_bytes=(1, 1)) as proxy,
        ReplayClient(proxy.address, name="a") as old,
    ):
        await old.take("t", 2)
        with pytest.raises(aionet.Refused, match="in use"):
            await ReplayClient(server.address, name="a").__aenter__()
        proxy.target = LOOPBACK
        await proxy.cut_all()
        async with ReplayClient(server.address, name="a") as new:
            assert (await new.take("t", 2, timeout=0))["n"].tolist() == [0, 1]
            assert [each.peer for each in lost] == ["a"]
            proxy.target = server.address
            with pytest.raises(aionet.PeerLost):
                await old.size("t")


@pytest.mark.parametrize("name", ["take", "sample"])
async def test_a_call_that_is_cancelled_at_any_moment_holds_no_rows(name):
    table, rng, got = queue_of(400), random.Random(0), []
    async with served(table) as (server, client):
        await table.extend(numbers(0, 400))
        cancelled = 0
        while len(got) < 400:
            task = asyncio.create_task(getattr(client, name)("t", 2))
            for _ in range(rng.randrange(12)):
                await asyncio.sleep(0)
            await cancel(task)
            cancelled += task.cancelled()
            got += [] if task.cancelled() else task.result()["n"].tolist()
        assert (got, cancelled > 20) == (list(range(400)), True)
        assert await client.size("t") == (400 if name == "take" else 0)
        assert sum(status_of(server)["rows_taken"].values()) == len(table)


async def test_a_batch_that_never_arrives_goes_back_and_none_is_drawn_for_a_client_that_is_away():
    table = queue_of()
    async with (
        ReplayServer(LOOPBACK, {"t": table}, peer_timeout=1e6) as server,
        CuttingProxy(server.address, cuts=0, max_bytes=(1, 1)) as proxy,
        ReplayClient(proxy.address) as client,
    ):
        calls = [asyncio.create_task(client.sample("t", 2)) for _ in range(2)]
        await until(lambda: len(table._gate.waiters) == 2)
        [session] = server._sessions
        session.channel._pump._can_write = False  # the first batch is drawn, and stays in the queue
        await table.extend(numbers(0, 2))
        await until(lambda: len(table) == 0)
        proxy.target = LOOPBACK
        await proxy.cut_all()
        await until(lambda: not session.channel.connected)
        await table.extend(numbers(2, 4))
        assert (await table.sample(2))["n"].tolist() == [2, 3]
        session.channel.abort("given up")
        assert (await table.sample(2))["n"].tolist() == [0, 1]
        for call in calls:
            await cancel(call)
        client._session.connection.fail(RuntimeError("done"))
        await client._session.visit.close(RuntimeError("done"))


async def test_a_closing_server_waits_for_word_of_the_batches_on_their_way(tmp_path):
    table, again = queue_of(), queue_of()
    server = ReplayServer(LOOPBACK, {"t": table}, snapshot_dir=tmp_path)
    await server.__aenter__()
    async with ReplayClient(server.address) as client:
        await table.extend(numbers(0, 6))
        taken = await client.take("t", 2)
        [session] = server._sessions
        session.channel._pump._can_write = False
        sampling = asyncio.create_task(client.sample("t", 2))
        await until(lambda: len(table) == 4)
        closing = asyncio.create_task(server.__aexit__(None, None, None))
        await until(lambda: server._is_winding_down)
        session.channel.on_break("cut by the test")
        assert (taken["n"].tolist(), (await sampling)["n"].tolist()) == ([0, 1], [2, 3])
        await closing
    async with ReplayServer(LOOPBACK, {"t": again}, snapshot_dir=tmp_path):
        assert (await again.take(len(again)))["n"].tolist() == [0, 1, 4, 5]


async def test_a_batch_that_arrives_as_the_server_finishes_does_not_come_back():
    table = queue_of()
    async with served(table) as (server, client):
        sampling = asyncio.create_task(client.sample("t", 2))
        await until(lambda: table._gate.waiters)
        await table.extend(numbers(0, 3))
        while len(table) > 1:
            await asyncio.sleep(0)
        await server.finish()
        assert (await sampling)["n"].tolist() == [0, 1]
        await until(lambda: not server._sessions)
    assert all_rows(table)["n"].tolist() == [2]


@pytest.mark.parametrize("kind", ["queue", "max_uses", "take"])
def test_ctrl_c_at_any_moment_of_a_blocking_draw_loses_no_row(kind, request):
    rows, rng, got = 2000, random.Random(0), []
    table = queue_of(rows)
    if kind == "max_uses":
        table = table_of(rows, sampler=rbcore.Fifo(), max_uses=1)
    table.buffer.extend(numbers(0, rows))
    server = ReplayServer(LOOPBACK, {"t": table})
    host = LoopThread(server, [LOOPBACK], "Host", "a ReplayServer")
    host.enter()
    request.addfinalizer(functools.partial(host.leave, None))
    # Not SIGALRM, which pytest-timeout has.
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    request.addfinalizer(functools.partial(signal.signal, signal.SIGPROF, before))
    interrupts = 0
    with BlockingReplayClient(server.address) as client:
        draw = client.take if kind == "take" else client.sample
        while len(got) < rows:
            try:
                signal.setitimer(signal.ITIMER_PROF, rng.uniform(1e-5, 2e-3))
                while len(got) < rows:
                    got += [draw("t", 1)]  # no call lies between its return and the list
                signal.setitimer(signal.ITIMER_PROF, 0)
            except KeyboardInterrupt:
                interrupts += 1
    assert sorted(int(batch["n"][0]) for batch in got) == list(range(rows))
    assert interrupts > 10
    wait_until(lambda: len(table) == (rows if kind == "take" else 0))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["rows", "steps"])
async def test_a_queues_room_is_its_free_rows_and_ids_never_change(kind, seed):
    buffer = rbcore.ReplayBuffer if kind == "rows" else rbcore.TransitionBuffer
    table = Table(buffer(12, sampler=rbcore.Fifo(), max_uses=1), limiter=Queue())
    rng, rows, taken, count = random.Random(seed), {}, set(), 0
    for _ in range(600):
        waiting, some = sorted(rows.keys() - taken), rng.sample(sorted(rows), min(2, len(rows)))
        match rng.choice(["add", "add", "add", "add", "take", "ack", "release", "delete"]):
            case "add" if len(rows) < 12:
                rows[await table.add(step(count), timeout=0)] = count
                count += 1
            case "add":
                with pytest.raises(TimeoutError):
                    await table.add(step(count), timeout=0)
            case "take" if waiting:
                batch = await table.take(min(3, len(waiting)), timeout=0)
                assert batch.ids.tolist() == waiting[:3]
                assert batch["next_obs"][:, 0].tolist() == [rows[i] + 1 for i in waiting[:3]]
                taken |= set(waiting[:3])
            case "ack" | "delete" | "release" as name:
                await getattr(table, name)(np.array(some, np.int64))
                taken -= set(some)
                for row in some if name != "release" else ():
                    del rows[row]
        assert len(table) == len(rows)
    assert count > 100
