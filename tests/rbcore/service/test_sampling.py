import asyncio

import numpy as np
import pytest

import rbcore
from rbcore.service import MinSize, ReplayClient, SamplesPerInsert, Table
from tests.rbcore.service.rig import cancel, numbers, served, step, table_of
from tests.waiting import until


async def test_client_has_the_buffers_calls():
    async with served(table_of(sampler=rbcore.Prioritized(alpha=1.0))) as (_, client):
        await client.extend("t", numbers(0, 4), priorities=[0, 1, 1, 1])
        ids = (await client.sample("t", 3, replace=False)).ids.min() + np.arange(-1, 3)
        await client.update("t", [ids[1]], {"n": [10]})
        await client.delete("t", [ids[2]])
        await client.update_priorities("t", [ids[3]], [0.0])
        batch = await client.sample("t", 5)
        assert isinstance(batch, rbcore.Batch)
        assert (batch["n"].tolist(), batch.ids.tolist()) == ([10] * 5, [ids[1]] * 5)
        assert batch["n"].flags.writeable
        assert (await client.get("t", ids[[3, 0]]))["n"].tolist() == [3, 0]
        assert await client.size("t") == 3
        await client.clear("t")
        assert await client.size("t") == 0


async def test_remote_batches_equal_local_ones_whatever_beta_is():
    table, twin = (table_of(sampler=rbcore.Prioritized(alpha=0.7)) for _ in range(2))
    for each in (table, twin):
        await each.extend(numbers(0, 100), priorities=np.arange(1, 101))
    async with served(table) as (_, client):
        for beta in (0.4, 0.4, 0.0, 0.7, 1.0):
            remote, local = (
                await client.sample("t", 32, beta=beta),
                await twin.sample(32, beta=beta),
            )
            assert remote["n"].tolist() == local["n"].tolist()
            assert remote.weights.dtype == np.float32
            np.testing.assert_allclose(remote.weights, local.weights, rtol=1e-6)


async def test_errors_arrive_as_their_own_type_and_the_client_goes_on():
    table = table_of(limiter=SamplesPerInsert(2, min_size=4), sampler=rbcore.Prioritized())
    await table.extend(numbers(0, 4))
    async with served(table) as (_, client):
        with pytest.raises(KeyError, match=r"no table 'x'\. The server has 't'"):
            await client.sample("x", 1)
        with pytest.raises(KeyError, match="The server has 't'"):
            await client.add("x", {"n": 1})
        with pytest.raises(KeyError, match="row 99"):
            await client.get("t", [99])
        with pytest.raises(ValueError, match="row 1"):
            await client.update_priorities("t", [0, 1], [1, np.nan])
        with pytest.raises(rbcore.SchemaError):
            await client.update("t", [0], {"n": [1.5]})
        with pytest.raises(TypeError):
            await client.delete("t", [object()])
        with pytest.raises(ValueError, match="never allow"):
            await client.sample("t", 17)
        assert len((await client.sample("t", 16)).ids) == 16


async def test_batch_over_the_limits_is_refused_before_it_is_drawn():
    table = Table(rbcore.TransitionBuffer(100, frame_stack=4, max_uses=50))
    frame = np.zeros(1000, np.uint8)
    await table.add(step(0) | {"obs": frame, "next_obs": frame})
    async with served(table, max_message_bytes=100_000) as (_, client):
        with pytest.raises(ValueError, match="max_message_bytes is 100000"):
            await client.sample("t", 13)
        assert table.rows_sampled == 0
        assert (await client.sample("t", 12))["obs"].shape == (12, 4, 1000)
    async with served(table_of()) as (_, client):
        with pytest.raises(ValueError, match="over the limit of 1048576"):
            await client.sample("t", 2**20 + 1)


async def test_time_out_names_the_limiter_and_draws_nothing_later():
    table = table_of(limiter=MinSize(5))
    await table.extend(numbers(0, 3))
    async with served(table) as (server, client):
        with pytest.raises(TimeoutError, match=r"sampling 2 rows.*MinSize\(5\).*holds 3") as raised:
            await client.sample("t", 2, timeout=0.01)
        assert server.address in str(raised.value)
        await client.size("t")
        await table.extend(numbers(3, 5))
        await client.size("t")
        assert table.rows_sampled == 0
        assert len((await client.sample("t", 2, timeout=0)).ids) == 2


@pytest.mark.parametrize("prefetch", [0, 3])
async def test_prefetched_rows_count_as_drawn(prefetch):
    table = table_of()
    await table.extend(numbers(0, 10))
    async with served(table, prefetch=prefetch) as (_, client):
        for _ in range(5):
            await client.sample("t", 8)
        await client.get("t", [0])
        assert table.rows_sampled == 8 * (5 + prefetch)


async def test_prefetch_never_takes_a_turn_from_a_waiting_sampler():
    table = table_of(limiter=SamplesPerInsert(1, min_size=8))
    await table.extend(numbers(0, 8))
    async with served(table) as (_, client):
        for _ in range(2):
            await client.sample("t", 7)
        await client.get("t", [0])
        await table.sample(2, timeout=0)
        sample = asyncio.create_task(client.sample("t", 7))
        await table.extend(numbers(8, 15))
        assert len((await sample).ids) == 7


@pytest.mark.parametrize(
    "change",
    [
        lambda client: client.delete("t", [0]),
        lambda client: client.update_priorities("t", [0], [0]),
        lambda client: client.update("t", [0], {"n": [1]}),
    ],
)
async def test_client_never_draws_what_it_has_itself_removed(change):
    table = table_of(sampler=rbcore.Prioritized())
    await table.extend(numbers(0, 2))
    async with served(table) as (_, client):
        for _ in range(3):
            await client.sample("t", 64)
        await change(client)
        assert set((await client.sample("t", 64))["n"]) == {1}


async def test_client_draws_what_it_has_just_flushed():
    table = table_of(1)
    await table.add({"n": 0})
    async with served(table) as (_, client):
        for n in range(1, 4):
            for _ in range(3):
                assert (await client.sample("t", 1))["n"] == n - 1
            await client.add("t", {"n": n})
            await client.flush()


async def test_table_with_max_uses_is_never_prefetched():
    table = table_of(max_uses=1)
    await table.extend(numbers(0, 100))
    async with served(table) as (_, client):
        for _ in range(4):
            await client.sample("t", 10)
        assert await client.size("t") == 60


@pytest.mark.parametrize("sizes", [(10, 10), (3, 17), (15, 5)])
async def test_batch_of_a_cancelled_sample_goes_to_the_next_call(sizes):
    table = table_of(max_uses=1)
    async with served(table) as (_, client):
        sample = asyncio.create_task(client.sample("t", 10))
        await until(lambda: table._gate.waiters)
        ids = await table.extend(numbers(0, 20))
        while not table.rows_sampled:
            await asyncio.sleep(0)
        await cancel(sample)
        assert sample.cancelled()
        batches = [await client.sample("t", size) for size in sizes]
    assert tuple(len(batch.ids) for batch in batches) == sizes
    assert sorted(n for batch in batches for n in batch["n"]) == list(range(20))
    assert all((ids[batch["n"]] == batch.ids).all() for batch in batches)


async def test_cancelling_at_any_moment_loses_and_repeats_no_row():
    table = table_of(max_uses=1)
    await table.extend(numbers(0, 600))
    rng = np.random.default_rng(0)
    seen = []
    async with served(table) as (_, client):
        while len(seen) < 600:
            size = min(int(rng.integers(1, 8)), 600 - len(seen))
            sample = asyncio.create_task(client.sample("t", size))
            for _ in range(rng.integers(12)):
                await asyncio.sleep(0)
            await cancel(sample)
            if not sample.cancelled():
                seen += sample.result()["n"].tolist()
    assert sorted(seen) == list(range(600))


async def test_more_waiting_calls_than_slots_keep_out_no_other_call():
    table = table_of(limiter=MinSize(2))
    async with served(table) as (_, client):
        samples = [asyncio.create_task(client.sample("t", 1)) for _ in range(600)]
        await until(lambda: len(table._gate.waiters) == 256)
        assert await client.size("t") == 0
        await client.extend("t", numbers(0, 2))
        assert len(await asyncio.gather(*samples)) == 600


async def test_remote_writers_and_sampler_keep_the_ratio():
    table = table_of(limiter=SamplesPerInsert(2, min_size=16))

    async def write():
        async with ReplayClient(server.address, max_pending_rows=8) as writer:
            for n in range(300):
                await writer.add("t", {"n": n})

    async with served(table) as (server, client):
        writers = asyncio.gather(write(), write())
        while table.rows_inserted < 600:
            await client.sample("t", 8)
            assert abs(2 * table.rows_inserted - table.rows_sampled) <= 32
        await writers
