import asyncio
import contextlib
import gc
import weakref
from functools import partial

import anyio
import numpy as np
import psutil
import pytest
import uvloop

import aionet
import rbcore
from aionet._channels.listener import Listener
from aionet._settings import ChannelSettings
from rbcore._rows.chunks import ChunkBuilder
from rbcore.service import (
    BlockingReplayClient,
    MinSize,
    ReplayClient,
    ReplayServer,
    SamplesPerInsert,
    Table,
)
from rbcore.service._client import connection
from rbcore.service._protocol import SERVICE
from tests.rbcore.service.rig import LOOPBACK, cancel, held, numbers, raw_client, served, table_of
from tests.waiting import until


def chunk_of(table, rows):
    builder = ChunkBuilder(table.buffer._core.description())
    builder.extend(builder.prepare(numbers(0, rows)), 0, rows)
    return "chunk", "t", rows, builder.take()


async def test_lost_client_is_reported_by_name_and_a_clean_one_is_not():
    losses = []
    async with served(table_of(), {"on_peer_lost": losses.append}) as (server, client):
        async with ReplayClient(server.address, name="clean"):
            pass
        with pytest.raises(ZeroDivisionError):
            async with ReplayClient(server.address, name="broken"):
                raise ZeroDivisionError
        await until(lambda: losses)
        assert await client.size("t") == 0
    assert [(type(loss), loss.peer) for loss in losses] == [(aionet.PeerLost, "broken")]


async def test_lost_clients_waiting_draw_and_rows_are_withdrawn(caplog):
    table = table_of(limiter=SamplesPerInsert(1, min_size=2))
    empty = table_of()
    async with ReplayServer(LOOPBACK, {"t": table, "empty": empty}) as server:

        async def act():
            async with ReplayClient(server.address, name="a") as client:
                await client.extend("t", numbers(0, 5))
                await client.sample("empty", 1)

        actor = asyncio.create_task(act())
        await until(lambda: table._gate.feeds and empty._gate.waiters)
        await cancel(actor)
        await until(lambda: not table._gate.feeds and not empty._gate.waiters)
    assert "unconfirmed rows dropped client='a' table='t' rows=3" in caplog.text


async def test_server_that_never_answers_gives_a_time_out_that_names_it(monkeypatch):
    monkeypatch.setattr(connection, "GRACE", 0.01)
    listener = Listener(
        LOOPBACK, ChannelSettings(), service=SERVICE, on_channel=lambda channel: None
    )
    await listener.open()
    try:
        with pytest.raises(TimeoutError, match=r"sampling 4 rows.*does not answer") as raised:
            async with ReplayClient(listener.address) as client:
                await client.sample("t", 4, timeout=0.01)
        assert listener.address in str(raised.value)
    finally:
        await listener.close()


async def test_calls_outside_the_block_are_explained():
    async with served(table_of()) as (server, client):
        await client.add("t", {"n": 1})
    for outside in (client, ReplayClient(server.address)):
        with pytest.raises(RuntimeError, match="async with"):
            await outside.add("t", {"n": 2})
        with pytest.raises(RuntimeError, match="async with"):
            await outside.sample("t", 1)
    with pytest.raises(TypeError, match=r"Table\(buffer\)"):
        ReplayServer(LOOPBACK, {"t": rbcore.ReplayBuffer(1)})


@pytest.mark.parametrize("ending", ["normal", "asyncio", "anyio"])
async def test_no_task_or_socket_outlives_the_blocks(ending):
    before = asyncio.all_tasks(), psutil.Process().num_fds()
    with contextlib.suppress(TimeoutError), anyio.CancelScope() as scope:
        async with asyncio.timeout(None) as limit, served(table_of()) as (_, client):
            await client.add("t", {"n": 1})
            await client.sample("t", 1)
            if ending == "asyncio":
                limit.reschedule(0)
            elif ending == "anyio":
                scope.cancel()
            if ending != "normal":
                await client.latest("never")
    assert (asyncio.all_tasks(), psutil.Process().num_fds()) == before


@pytest.mark.parametrize(
    "message",
    [
        None,
        np.zeros(3),
        (np.zeros(3), "t", 1, []),
        ("chunk", "missing", 1, []),
        ("chunk", "t", 1, [None]),
        ("chunk", "t", -1, []),
    ],
)
async def test_malformed_message_ends_only_that_session(message):
    losses = []
    async with served(table_of(), {"on_peer_lost": losses.append}) as (server, client):
        async with raw_client(server) as channel:
            await channel.send(message)
            with pytest.raises(aionet.PeerLost, match="broke the replay protocol"):
                await channel.recv()
        assert await client.size("t") == 0
    assert [loss.peer for loss in losses] == ["raw"]


@pytest.mark.parametrize(
    ("operation", "args"),
    [
        ("_table", ()),
        ("sample", ()),
        ("open", ("t", {"x": "object"})),
        ("size", ([],)),
        ("sample", ([0] * 100,)),
        ("draw", ("t", "shuffle", (), True, 1)),
    ],
)
async def test_malformed_call_gets_an_error(operation, args):
    async with served(table_of()) as (server, _), raw_client(server) as channel:
        await channel.send(("call", 7, operation, args))
        assert (await channel.recv())[:2] == ("error", 7)


async def test_writer_that_ignores_its_credit_is_disconnected():
    table = table_of(limiter=SamplesPerInsert(1), schema={"n": "int64"})
    losses = []
    options = {"queue_bytes": 65536, "on_peer_lost": losses.append}
    async with served(table, options) as (server, _), raw_client(server) as channel:
        for _ in range(30):
            channel.try_send(chunk_of(table, 100))
        await until(lambda: losses)
    assert "credit" in str(losses[0])
    assert not table._gate.feeds


async def test_client_that_opens_too_many_calls_is_disconnected():
    table = table_of(limiter=MinSize(1))
    losses = []
    options = {"on_peer_lost": losses.append}
    async with served(table, options) as (server, _), raw_client(server) as channel:
        for number in range(600):
            channel.try_send(("call", number, "sample", ("t", 1, True, True, 1 << 30)))
        await until(lambda: losses)
    assert "too many calls" in str(losses[0])
    assert not table._gate.waiters


async def test_client_that_stops_reading_is_owed_little_and_holds_up_nobody():
    table = table_of()
    await table.add({"x": np.zeros(1 << 20, np.uint8)})
    async with (
        served(table, {"queue_bytes": 65536}) as (server, client),
        raw_client(server, queue_bytes=65536) as channel,
    ):
        for number in range(200):
            await channel.send(("call", number, "sample", ("t", 1, True, True, 1 << 30)))
        # Not `flush`, whose acknowledgement may be behind an answer that nobody reads.
        await until(lambda: any(each.channel.parser.received == 200 for each in server._sessions))
        for _ in range(20):
            await client.get("t", [0])
        assert table.rows_sampled <= 4
        await client.sample("t", 1)
        numbers_answered = [(await channel.recv())[1] for _ in range(200)]
        assert sorted(numbers_answered) == list(range(200))


async def test_closing_server_ends_waiting_calls_and_logs_no_error(caplog):
    table = table_of()

    async def learn():
        async with ReplayClient(server.address, peer_timeout=0.1) as client:
            return await asyncio.gather(
                client.sample("t", 1), client.latest("policy"), return_exceptions=True
            )

    async with ReplayServer(LOOPBACK, {"t": table}) as server:
        learner = asyncio.create_task(learn())
        await until(lambda: table._gate.waiters)
    assert [type(result) for result in await learner] == [aionet.PeerLost] * 2
    assert not table._gate.waiters
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_rows_arrive_once_across_broken_connections():
    table = table_of(20_000, SamplesPerInsert(1, min_size=100))

    async def learn():
        while True:
            await client.sample("t", 50)

    async with served(table, max_pending_rows=256) as (_, client):
        learner = asyncio.create_task(learn())
        channel = client._session.visit.conversation.channel
        for n in range(20_000):
            await client.add("t", {"n": n})
            if n % 1000 == 999 and channel.connected:
                channel.on_break("cut by the test")
        await client.flush()
        await cancel(learner)
        assert channel.stats().reconnects >= 10
    assert held(table) == list(range(20_000))


def test_service_runs_on_uvloop():
    async def main():
        table = table_of(limiter=SamplesPerInsert(1, min_size=10))
        async with served(table) as (_, client):
            await client.extend("t", numbers(0, 100))
            while table.rows_inserted < 100:
                await client.sample("t", 10)
            with pytest.raises(TimeoutError, match="nothing yet"):
                await client.latest("policy", timeout=0)
        return held(table)

    assert uvloop.run(main()) == list(range(100))


async def test_a_departed_clients_memory_goes_without_the_garbage_collector():
    table = Table(rbcore.ReplayBuffer(100))
    async with ReplayServer(LOOPBACK, {"t": table}) as server:
        gc.disable()
        try:
            for fails in (False, True):
                with contextlib.suppress(KeyError):
                    async with ReplayClient(server.address) as client:
                        await client.add("t", {"x": 1})
                        await client.sample("t", 2)
                        [channel] = [weakref.ref(each.channel) for each in server._sessions]
                        with pytest.raises(TimeoutError):
                            await client.latest("unpublished", timeout=0)
                        if fails:
                            raise KeyError
                await until(lambda channel=channel: channel() is None)
        finally:
            gc.enable()


@pytest.mark.parametrize(
    ("timeout", "error"),
    [(-1, ValueError), (float("nan"), ValueError), ("5", TypeError), (True, TypeError)],
)
async def test_bad_timeout_is_refused_even_by_a_call_that_need_not_wait(timeout, error):
    row = {"n": 0}
    calls = {
        "add": [row],
        "extend": [numbers(0, 1)],
        "sample": [1],
        "get": [[0]],
        "update_priorities": [[0], [1]],
        "update": [[0], numbers(0, 1)],
        "delete": [[0]],
        "clear": [],
    }

    def block():
        with BlockingReplayClient(server.address) as blocking:
            blocking.add("t", row)
            for name, arguments in calls.items():
                with pytest.raises(error, match="timeout must be"):
                    getattr(blocking, name)("t", *arguments, timeout=timeout)

    table = table_of()
    async with served(table) as (server, client):
        await client.add("t", row)
        await asyncio.to_thread(block)
        attempts = [client.flush, client.status, partial(client.latest, "policy"), server.finish]
        for name, arguments in calls.items():
            attempts.append(partial(getattr(table, name), *arguments))
            attempts.append(partial(getattr(client, name), "t", *arguments))
        for attempt in attempts:
            with pytest.raises(error, match="timeout must be"):
                await attempt(timeout=timeout)
    assert (len(table), table.rows_sampled) == (2, 0)
