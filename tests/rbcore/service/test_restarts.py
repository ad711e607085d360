"""A server closes, and another listens at its address."""

import asyncio
import contextlib

import pytest

import aionet
from rbcore.service import ReplayClient, ReplayServer, SamplesPerInsert, ServerRestarted
from tests.rbcore.service.rig import LOOPBACK, held, numbers, table_of
from tests.waiting import until


class Site:
    """One address, and one server after another there."""

    def __init__(self):
        self.address = LOOPBACK
        self.running = contextlib.AsyncExitStack()

    async def start(self, table, *, called="t", **options):
        await self.stop()
        server = ReplayServer(self.address, {called: table}, **options)
        self.server = await self.running.enter_async_context(server)
        self.address = server.address
        return table

    async def stop(self):
        await self.running.aclose()


@pytest.fixture
async def site():
    site = Site()
    async with site.running:
        yield site


async def noticed(client):
    await until(lambda: not client._session.visit.conversation.channel.connected)


async def test_rows_written_while_no_server_listens_reach_the_next_one(site):
    old = await site.start(table_of())
    async with ReplayClient(site.address) as client:
        await client.extend("t", numbers(0, 5))
        await client.flush()
        await site.stop()
        await noticed(client)
        for n in range(5, 10):
            await client.add("t", {"n": n}, timeout=0)
            await asyncio.sleep(0.005)
        size = asyncio.create_task(client.size("t"))
        with pytest.warns(RuntimeWarning, match="has lost 5 of this client's rows"):  # noqa: PT031
            new = await site.start(table_of())
            assert await size == 5
        await client.flush()
    assert (held(old), held(new)) == ([0, 1, 2, 3, 4], [5, 6, 7, 8, 9])


async def test_unconfirmed_rows_are_logged_never_resent_and_reported_by_each_open_flush(
    site, caplog
):
    old = await site.start(table_of(limiter=SamplesPerInsert(1, min_size=2, tolerance=1)))
    async with ReplayClient(site.address) as client:
        await client.extend("t", numbers(0, 9))
        flushes = asyncio.gather(client.flush(), client.flush(), return_exceptions=True)
        await until(lambda: client._writers["t"].rows_done == 2)
        with pytest.warns(RuntimeWarning, match="has lost 9 of this client's rows"):  # noqa: PT031
            new = await site.start(table_of())
            errors = await flushes
        for error in errors:
            assert (type(error), error.unconfirmed, error.rolled_back) == (ServerRestarted, 7, 2)
            assert "before it confirmed 7 rows" in str(error)
            assert "after its last snapshot may be gone too" in str(error)
        await client.add("t", {"n": 9})
        await client.flush()
    assert (held(old), held(new)) == ([0, 1], [9])
    assert "unconfirmed_rows=7" in caplog.text


async def test_waiting_sample_goes_on_and_batches_prefetched_from_the_lost_server_are_dropped(site):
    old = await site.start(table_of())
    await old.extend(numbers(0, 4))
    async with ReplayClient(site.address) as client:
        await client.sample("t", 2)
        await client.sample("t", 2)
        waiting = asyncio.create_task(client.sample("t", 5, replace=False))
        await until(lambda: old._gate.waiters and old.rows_sampled == 8)
        new = await site.start(table_of())
        await new.extend(numbers(100, 105))
        assert sorted((await waiting)["n"]) == [100, 101, 102, 103, 104]
        assert (await client.sample("t", 2))["n"].min() >= 100


async def test_any_version_of_the_new_server_is_newer_than_the_lost_ones(site):
    await site.start(table_of())
    for _ in range(5):
        await site.server.publish("policy", "old")
    async with ReplayClient(site.address) as client:
        assert await client.latest("policy") == (5, "old")
        waiting = asyncio.create_task(client.latest("policy", newer_than=5))
        await client.size("t")
        await site.start(table_of())
        await site.server.publish("policy", "new")
        version, weights = await waiting
        assert (version > 5, weights) == (True, "new")
        with pytest.raises(TimeoutError):
            await client.latest("policy", newer_than=version, timeout=0)


async def test_with_no_new_server_calls_raise_peer_lost(site):
    await site.start(table_of())
    async with ReplayClient(site.address, peer_timeout=0.1) as client:
        await site.stop()
        with pytest.raises(aionet.PeerLost, match=r"it has closed.*no server took its place"):
            await client.latest("policy")


@pytest.mark.parametrize(
    ("change", "cause"), [({"token": "another"}, "token"), ({"called": "u"}, "no table 't'")]
)
async def test_new_server_that_cannot_serve_the_client_ends_it_with_the_cause(site, change, cause):
    await site.start(table_of())
    async with ReplayClient(site.address) as client:
        await client.add("t", {"n": 0})
        await client.flush()
        await site.start(table_of(), **change)
        with pytest.raises(aionet.PeerLost, match=cause):
            await client.size("t")


async def test_leaving_does_not_wait_for_a_new_server_and_leaves_no_task(site):
    await site.start(table_of())
    async with ReplayClient(site.address, peer_timeout=1000) as client:
        await site.stop()
        await noticed(client)
        with pytest.raises(TimeoutError, match="the connection is broken"):
            await client.size("t", timeout=0)
    assert asyncio.all_tasks() == {asyncio.current_task()}
