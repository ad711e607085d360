import asyncio
import contextlib
import re
import time

import numpy as np
import pytest

import aionet
import rbcore
from rbcore.service import ReplayClient, ReplayServer, SamplesPerInsert, Table
from rbcore.service._client.writer import LINGER
from rbcore.service._table.changes import Leave
from tests.rbcore.service.rig import LOOPBACK, cancel, held, numbers, served, step, table_of
from tests.waiting import until


def stuck_table(rows):
    """A table that takes this many rows, and then holds writers back."""
    return table_of(10_000, SamplesPerInsert(1, min_size=rows))


@pytest.mark.parametrize("max_pending_rows", [1, 7, 8192])
async def test_rows_arrive_once_and_in_order(max_pending_rows):
    table = table_of()
    async with served(table, max_pending_rows=max_pending_rows) as (_, client):
        for start in range(0, 500, 50):
            for n in range(start, start + 20):
                await client.add("t", {"n": n})
            await client.extend("t", numbers(start + 20, start + 50))
        await client.flush()
        assert held(table) == list(range(500))


async def test_row_may_be_changed_as_soon_as_add_returns():
    table = table_of()
    obs = np.zeros(20_000, np.float32)
    async with served(table) as (_, client):
        for n in range(50):
            obs[:] = n
            await client.add("t", {"deep": {"obs": obs}})
    stored = table.buffer.get(table.buffer._core.next_id - np.arange(table.rows_inserted, 0, -1))[
        "deep"
    ]["obs"]
    assert (stored == np.arange(50)[:, None]).all()


async def test_part_filled_chunk_leaves_by_itself():
    table = table_of()
    async with served(table) as (_, client):
        for n in range(3):
            await client.add("t", {"n": n})
        await until(lambda: len(table) == 3)
        assert held(table) == [0, 1, 2]


async def test_actor_that_computes_between_rows_keeps_none_back():
    async with served(table_of()) as (_, client):
        for n in range(3):
            await client.add("t", {"n": n})
        time.sleep(2 * LINGER)
        await client.add("t", {"n": 3})
        assert len(client._writers["t"].builder) == 0


async def test_a_crowd_on_one_loop_gathers_its_rows_and_needs_no_further_call(monkeypatch):
    monkeypatch.setattr("rbcore.service._client.tempo._EARLY_CHUNKS", 0)
    table = table_of()
    async with served(table) as (server, _), contextlib.AsyncExitStack() as stack:
        crowd = [await stack.enter_async_context(ReplayClient(server.address)) for _ in range(20)]
        for n, client in enumerate(crowd):
            await client.add("t", {"n": n})
            assert len(client._writers["t"].builder) == 1
        await until(lambda: len(table) == 20)
    assert sorted(held(table)) == list(range(20))


async def test_no_call_passes_one_that_yields_to_the_loop():
    async with served(table_of()) as (_, client):
        await client.add("t", {"n": 0})
        await client.size("t")

        async def clear_when_due():
            time.sleep(LINGER)
            await client.clear("t")

        _, size = await asyncio.gather(clear_when_due(), client.size("t"))
        assert size == 0


async def test_rows_travel_in_chunks_and_frames_cross_once(monkeypatch):
    monkeypatch.setattr("rbcore.service._client.writer.LINGER", 1000)  # no stall cuts a chunk
    frames = np.random.default_rng(0).integers(0, 256, (501, 84, 84), dtype=np.uint8)
    table = Table(rbcore.TransitionBuffer(500))
    async with served(table) as (_, client):
        for n in range(500):
            await client.add("t", step(0) | {"obs": frames[n], "next_obs": frames[n + 1]})
        await client.flush()
        assert client._writers["t"]._lane.cost_sent < 1.1 * frames.nbytes
    batch = table.buffer.get(table.buffer._core.next_id - np.arange(table.rows_inserted, 0, -1))
    assert (batch["obs"] == frames[:-1]).all()
    assert (batch["next_obs"] == frames[1:]).all()


async def test_tasks_share_a_client_across_tables():
    tables = {"a": table_of(), "b": table_of()}

    async def write(name, start):
        for n in range(start, start + 200):
            await client.add(name, {"n": n})

    async with (
        ReplayServer(LOOPBACK, tables) as server,
        ReplayClient(server.address, max_pending_rows=16) as client,
    ):
        await asyncio.gather(write("a", 0), write("a", 200), write("b", 400))
    assert sorted(held(tables["a"])) == list(range(400))
    assert held(tables["b"]) == list(range(400, 600))


async def test_writer_runs_ahead_by_exactly_max_pending_rows():
    table = stuck_table(20)
    async with served(table, max_pending_rows=10) as (_, client):
        for n in range(30):
            await client.add("t", {"n": n})
        with pytest.raises(TimeoutError, match=r"adding a row to table 't'.*SamplesPerInsert"):
            await client.add("t", {"n": -1}, timeout=0.02)
        with pytest.raises(TimeoutError, match=r"flushing 10 rows.*holds 20 rows"):
            await client.flush(timeout=0.02)
        await table.sample(10)
    assert held(table) == list(range(30))


async def test_cancelled_writes_take_no_row():
    table = stuck_table(20)
    async with served(table, max_pending_rows=10) as (_, client):
        await client.extend("t", numbers(0, 25))
        await until(lambda: len(table) == 20)
        extend = asyncio.create_task(client.extend("t", numbers(100, 108)))
        await client.size("t")
        await cancel(extend)
        await client.extend("t", numbers(25, 30))
        add = asyncio.create_task(client.add("t", {"n": -1}))
        await client.size("t")
        await cancel(add)
        await table.sample(30)
    assert held(table) == list(range(30))


async def test_time_out_in_a_split_extend_says_how_many_rows_were_taken():
    table = stuck_table(20)
    async with served(table, max_pending_rows=10) as (_, client):
        await client.add("t", {"n": -1})
        with pytest.raises(TimeoutError) as raised:
            await client.extend("t", numbers(0, 100), timeout=0.05)
        taken = int(re.search(r"(\d+) of 100 rows taken", str(raised.value))[1])
        await client.extend("t", numbers(taken, 20))
        await table.sample(10)
    assert 0 < taken < 30
    assert held(table) == list(range(-1, max(taken, 20)))


async def test_server_splits_chunks_to_keep_the_ratio():
    table = table_of(2000, SamplesPerInsert(4, min_size=10))
    async with served(table) as (_, client):
        await client.extend("t", numbers(0, 2000))
        while table.rows_inserted < 2000:
            await table.sample(16)
            assert abs(4 * table.rows_inserted - table.rows_sampled) <= 40
    assert held(table) == list(range(2000))


async def test_held_back_writer_holds_back_nothing_else():
    tables = {"t": stuck_table(20), "other": table_of()}
    big = {"x": np.zeros((300, 1000), np.float32)}
    async with (
        ReplayServer(LOOPBACK, tables, queue_bytes=65536) as server,
        ReplayClient(server.address, queue_bytes=65536) as client,
    ):
        extend = asyncio.create_task(client.extend("t", big))
        await until(lambda: len(tables["t"]) == 20)
        batch = await client.sample("t", 4)
        await client.update_priorities("t", batch.ids, np.ones(4))
        await server.publish("policy", np.ones(100_000))
        assert (await client.latest("policy"))[0] == 1
        await client.add("other", {"n": 1})
        await until(lambda: len(tables["other"]) == 1)
        assert not extend.done()
        assert sum(feed.waiting for feed in tables["t"]._gate.feeds) * 4000 <= 2 * 65536
        while tables["t"].rows_inserted < 300:
            await client.sample("t", 10)
        await extend


async def test_bad_row_fails_only_its_own_call_and_client():
    table = table_of(schema={"n": "uint8"}, sampler=rbcore.Prioritized())
    async with served(table) as (server, client), ReplayClient(server.address) as other:
        await client.add("t", {"n": 1})
        with pytest.raises(rbcore.SchemaError, match="'n'"):
            await client.add("t", {"n": 300})
        with pytest.raises(rbcore.SchemaError):
            await client.extend("t", {"n": np.array([2, 3, 300])})
        with pytest.raises(ValueError, match="priorit"):
            await client.add("t", {"n": 2}, priority=float("nan"))
        await client.flush()
        await other.add("t", {"n": 4})
    assert held(table) == [1, 4]


async def test_bad_or_empty_first_write_sets_no_schema():
    table = table_of()
    async with served(table) as (_, client):
        with pytest.raises(ValueError, match="priorit"):
            await client.add("t", {"wrong": 1.0}, priority=-1)
        await client.extend("t", {"wrong": np.zeros(0)})
        await client.add("t", {"n": 5})
    assert held(table) == [5]


async def test_first_writer_sets_the_schema_for_the_second():
    async with served(table_of()) as (server, client), ReplayClient(server.address) as other:
        results = await asyncio.gather(
            client.add("t", {"n": 1}), other.add("t", {"m": 1}), return_exceptions=True
        )
    assert {type(result) for result in results} == {type(None), rbcore.SchemaError}


async def test_row_that_the_server_rejects_raises_once_by_the_next_flush():
    table = table_of(sampler=rbcore.Prioritized(alpha=2.0))
    async with served(table) as (server, client), ReplayClient(server.address) as other:
        await client.add("t", {"n": 0})
        await client.flush()
        # As a client of another version might, this one lets through what the server will not.
        writer = client._writers["t"]
        writer.builder = type(writer.builder)(
            table.buffer._core.description() | {"priority_limit": np.inf}
        )
        await client.add("t", {"n": 1}, priority=1e300)
        with pytest.raises(ValueError, match="priorit") as raised:
            await client.flush()
        assert "rejected 1 rows" in raised.value.__notes__[0]
        await client.add("t", {"n": 2})
        await client.flush()
        await other.add("t", {"n": 3})
    assert held(table) == [0, 2, 3]


async def test_chunks_fit_max_message_bytes_and_a_larger_row_is_refused():
    tables = {"t": table_of(), "wide": table_of()}
    async with (
        ReplayServer(LOOPBACK, tables, max_message_bytes=8192) as server,
        ReplayClient(server.address) as client,
    ):
        await client.extend("t", {"x": np.ones((100, 100))})
        with pytest.raises(ValueError, match="max_message_bytes is 8192"):
            await client.add("wide", {"x": np.ones(2000)})
    assert len(tables["t"]) == 100


async def test_two_writers_on_stream_zero_do_not_mix():
    table = Table(rbcore.TransitionBuffer(100, n_step=2, gamma=1.0))
    async with served(table) as (server, first), ReplayClient(server.address) as second:
        for obs in range(3):
            for client, reward in ((first, 1), (second, 100)):
                await client.add("t", step(obs, reward), stream=0)
                await client.flush()
    assert held(table, "reward") == [2, 200, 2, 200, 1, 100]


async def test_streams_close_when_their_writer_goes():
    table, closed = Table(rbcore.TransitionBuffer(100, n_step=2, gamma=1.0)), []
    apply = table._contents.apply

    def watched_apply(change, *stamp):
        if isinstance(change, Leave):
            closed.append(table._contents.accounts[stamp[0]].owner)
        return apply(change, *stamp)

    table._contents.apply = watched_apply
    async with ReplayServer(LOOPBACK, {"t": table}) as server:
        async with ReplayClient(server.address) as client:
            await client.add("t", step(0, 1))
        await until(lambda: len(closed) == 1)
        with pytest.raises(ZeroDivisionError):  # noqa: PT012
            async with ReplayClient(server.address) as client:
                await client.add("t", step(1, 10))
                await client.flush()
                raise ZeroDivisionError
        await until(lambda: len(set(closed)) == 2)
    assert held(table, "reward") == [1, 10]


async def test_leaving_with_rows_that_the_limiter_never_takes_is_an_error():
    table = stuck_table(2)
    with pytest.raises(TimeoutError, match=r"(?s)flushing 3 rows.*SamplesPer.*finish"):  # noqa: PT012
        async with served(table, peer_timeout=0.2) as (_, client):
            await client.extend("t", numbers(0, 5))
            await until(lambda: client._writers["t"].rows_done == 2)


async def test_waiting_writer_hears_that_the_server_has_closed(caplog):
    async with ReplayServer(LOOPBACK, {"t": stuck_table(2)}) as server:

        async def act():
            async with ReplayClient(server.address, max_pending_rows=4, peer_timeout=0.1) as client:
                for n in range(100):
                    await client.add("t", {"n": n})

        actor = asyncio.create_task(act())
        await until(lambda: sum(feed.waiting for feed in server._tables["t"]._gate.feeds) == 4)
    with pytest.raises(aionet.PeerLost, match="4 rows were written and not confirmed") as raised:
        await actor
    assert raised.value.unconfirmed == 4
    assert "closed with unconfirmed rows table='t' rows=4" in caplog.text


async def test_tight_add_loop_lets_other_tasks_run():
    async with served(table_of(), max_pending_rows=10**9) as (_, client):
        await client.add("t", {"n": 0})
        other = asyncio.create_task(asyncio.sleep(0))
        for n in range(100_000):
            await client.add("t", {"n": n})
            if other.done():
                break
        assert other.done()
