"""The learner says that the work is over."""

import asyncio
import contextlib
import pickle

import pytest

import aionet
from rbcore.service import (
    BlockingReplayClient,
    ReplayClient,
    ReplayServer,
    SamplesPerInsert,
    ServerFinished,
    ServerRestarted,
)
from tests.rbcore.service.rig import LOOPBACK, held, numbers, raw_client, served, table_of
from tests.waiting import until


def stuck_table():
    return table_of(limiter=SamplesPerInsert(1, min_size=2, tolerance=1))


async def test_held_back_actor_is_released_with_its_count_of_rows_and_nothing_is_lost(caplog):
    def act():
        with BlockingReplayClient(server.address, max_pending_rows=4, peer_timeout=1000) as client:
            for n in range(100):
                client.add("t", {"n": n})

    table, losses = stuck_table(), []
    async with ReplayServer(LOOPBACK, {"t": table}, on_peer_lost=losses.append) as server:
        actor = asyncio.create_task(asyncio.to_thread(act))
        await until(lambda: sum(feed.waiting for feed in table._gate.feeds) == 4)
        await server.finish()
        await table.sample(2)  # which would make room for them
    with pytest.raises(ServerFinished, match="last 4 rows") as raised:
        await actor
    assert (raised.value.unconfirmed, held(table), losses) == (4, [0, 1], [])
    assert [each.message for each in caplog.records if each.levelname != "INFO"] == []


async def test_waiting_and_later_calls_raise_and_a_flushed_client_leaves_quietly():
    table = table_of()
    async with served(table) as (server, client):
        await client.add("t", {"n": 0})
        await client.flush()
        assert await client.poll_latest("policy") is None
        waiting = [client.sample("t", 2, replace=False), client.latest("policy")]
        waiting = asyncio.gather(*waiting, return_exceptions=True)
        await until(lambda: table._gate.waiters)
        await server.finish()
        assert [type(error) for error in await waiting] == [ServerFinished] * 2
        for call in (client.add("t", {"n": 1}), client.size("t"), client.poll_latest("policy")):
            with pytest.raises(ServerFinished):
                await call
        assert not table._gate.waiters
        assert server.status()["clients"] == []


async def test_leaving_with_rows_that_no_table_got_raises():
    with pytest.raises(ServerFinished, match="last 3 rows"):  # noqa: PT012
        async with served(stuck_table()) as (server, client):
            await client.extend("t", numbers(0, 5))
            await client.size("t")
            await server.finish()


async def test_client_that_comes_later_is_told_too():
    table = table_of()
    async with ReplayServer(LOOPBACK, {"t": table}) as server:
        await server.finish()
        async with ReplayClient(server.address) as client:
            with pytest.raises(ServerFinished):
                await client.add("t", {"n": 0})
    assert len(table) == 0
    with pytest.raises(RuntimeError, match="async with"):
        await server.finish()


@pytest.mark.parametrize("wrote", [False, True])
async def test_client_that_comes_from_a_lost_server_is_told_too(wrote):
    async with contextlib.AsyncExitStack() as stack:
        async with ReplayServer(LOOPBACK, {"t": table_of()}) as first:
            client = await stack.enter_async_context(ReplayClient(first.address))
            if wrote:
                await client.add("t", {"n": 0})
                await client.flush()
        async with ReplayServer(first.address, {"t": table_of()}) as second:
            await second.finish()
            with pytest.raises(ServerFinished):
                await client.latest("policy")


async def test_finish_waits_for_a_client_that_has_not_heard():
    async with ReplayServer(LOOPBACK, {}) as server, raw_client(server) as channel:
        await until(lambda: server.status()["clients"])
        with pytest.raises(TimeoutError, match="1 clients have not left"):
            await server.finish(timeout=0)
        finishing = asyncio.create_task(server.finish())
        assert await channel.recv() == ("finished",)
        await channel.end()
        await finishing


@pytest.mark.parametrize("kind", [ServerFinished, ServerRestarted])
def test_the_errors_are_not_a_lost_peer_and_can_leave_a_worker_process(kind):
    error = pickle.loads(pickle.dumps(kind("text", 7)))
    assert (type(error), str(error), error.unconfirmed) == (kind, "text", 7)
    assert isinstance(error, aionet.Error)
    assert not isinstance(error, aionet.PeerLost)
