import asyncio
import contextlib

import numpy as np
import pytest
from scipy.stats import chisquare

import rbcore
from rbcore.service import MinSize, ReplayClient, SamplesPerInsert, Table
from rbcore.service._client.shards.drawing import Drawer
from tests.rbcore.service.rig import cancel, numbers, queue_of, step, table_of
from tests.rbcore.service.shards.rig import servers_of, sharded
from tests.waiting import until

SIZES = 2, 20, 200
BOUNDS = np.cumsum((0, *SIZES))
# With these the smallest shard has a hundred times the total of the largest.
SCALES = 1e4, 1e2, 1


def filled(sizes, **options):
    tables, start = [table_of(**options) for _ in sizes], 0
    for table, size in zip(tables, sizes, strict=True):
        table.buffer.extend(numbers(start, start := start + size))
    return tables


def priorities_of(scales):
    return np.repeat(scales, SIZES) * np.random.default_rng(0).uniform(0.9, 1.1, sum(SIZES))


async def draws_from(sampler, priorities, prefetch=0):
    tables = [table_of(sampler=sampler) for _ in SIZES]
    for table, start, stop in zip(tables, BOUNDS, BOUNDS[1:], strict=False):
        given = None if priorities is None else priorities[start:stop]
        table.buffer.extend(numbers(start, stop), priorities=given)
    async with sharded(tables, prefetch=prefetch) as client:
        client._rng = np.random.default_rng(0)
        return [await client.sample("t", 4096, beta=0.7) for _ in range(60)]


def p_value(batches, masses, rows=slice(None)):
    counts = np.bincount(np.concatenate([b["n"][rows] for b in batches]), minlength=sum(SIZES))
    return chisquare(counts, masses / masses.sum() * counts.sum()).pvalue


@pytest.mark.parametrize("scales", [None, SCALES, (1, 1, 1)])
async def test_unequal_shards_draw_as_one_table_and_equal_shares_do_not(scales, monkeypatch):
    sampler = rbcore.Uniform() if scales is None else rbcore.Prioritized(alpha=1.0)
    priorities = None if scales is None else priorities_of(scales)
    masses = np.ones(sum(SIZES)) if scales is None else priorities
    batches = await draws_from(sampler, priorities)
    assert p_value(batches, masses) > 0.01
    assert p_value(batches, masses, slice(2048)) > 0.01

    shares = Drawer._shares
    monkeypatch.setattr(
        Drawer,
        "_shares",
        lambda self, count, offers: shares(self, count, dict.fromkeys(offers, (count, 1.0))),
    )
    assert p_value(await draws_from(sampler, priorities), masses) < 1e-12


async def test_batches_that_are_drawn_ahead_are_fair_too():
    """Which totals they share depends on the clock, so the seed does not fix this outcome."""
    priorities = priorities_of(SCALES)
    batches = await draws_from(rbcore.Prioritized(alpha=1.0), priorities, prefetch=4)
    assert p_value(batches, priorities) > 1e-6


async def test_importance_weights_are_those_of_one_table():
    sampler, priorities = rbcore.Prioritized(alpha=0.6), priorities_of(SCALES)
    whole = rbcore.ReplayBuffer(1000, sampler=sampler, seed=0)
    whole.extend(numbers(0, sum(SIZES)), priorities=priorities)
    model = whole.sample(1 << 18, beta=0.7)
    weights = np.zeros(sum(SIZES))
    weights[model["n"]] = model.weights
    for batch in await draws_from(sampler, priorities):
        expected = weights[batch["n"]]
        np.testing.assert_allclose(batch.weights, expected / expected.max(), rtol=1e-5)


async def test_an_empty_shard_and_one_that_holds_back_are_filled_in_for():
    async with sharded(filled([0, 3, 50], limiter=MinSize(10))) as client:
        for _ in range(5):
            assert (await client.sample("t", 64))["n"].min() >= 3


async def test_limiters_count_for_each_shard_and_lose_nothing_to_prefetching():
    tables = [table_of(limiter=SamplesPerInsert(2, min_size=1, tolerance=40)) for _ in range(2)]
    for table in tables:
        await table.extend(numbers(0, 10))
    alone = table_of(limiter=SamplesPerInsert(2, min_size=1, tolerance=40))
    await alone.extend(numbers(0, 10))

    async def allowed(sample):
        count = 0
        with contextlib.suppress(TimeoutError):
            while True:
                await sample(1, timeout=0)
                count += 1
        return count

    async with sharded(tables) as client:
        drawn = sum([len((await client.sample("t", 8)).ids) for _ in range(4)])
        client._drawer("t").discard(None)
        client._drawer("t").stop_prefetching()
        await until(lambda: sum(table.rows_sampled for table in tables) == drawn)
        drawn += await allowed(lambda *a, **k: client.sample("t", *a, **k))
    assert drawn == 2 * await allowed(alone.sample)


async def test_a_draw_waits_until_the_shards_have_enough_between_them():
    tables = [queue_of() for _ in range(3)]
    async with sharded(tables) as client:
        with pytest.raises(TimeoutError):
            await client.sample("t", 6, timeout=0.05)
        drawing = asyncio.create_task(client.sample("t", 6))
        await tables[0].extend(numbers(0, 1))
        await tables[2].extend(numbers(1, 5))
        await asyncio.sleep(0.1)
        assert not drawing.done()
        assert sum(map(len, (table.buffer for table in tables))) == 5
        await tables[2].extend(numbers(5, 6))
        assert (await drawing)["n"].tolist() == list(range(6))
        assert await client.size("t") == 0


async def test_cancelled_draws_of_a_queue_lose_and_repeat_nothing():
    tables, seen = [queue_of(400) for _ in range(3)], []
    for n, table in enumerate(tables):
        await table.extend(numbers(300 * n, 300 * n + 300))
    rng = np.random.default_rng(0)
    async with sharded(tables) as client:
        while len(seen) < 900:
            drawing = asyncio.create_task(client.sample("t", 10))
            for _ in range(rng.integers(60)):
                await asyncio.sleep(0)
            await cancel(drawing)
            batch = await client.sample("t", 10) if drawing.cancelled() else drawing.result()
            seen += batch["n"].tolist()
    assert sorted(seen) == list(range(900))


async def test_two_takers_share_the_rows_and_released_ones_come_again():
    tables = [queue_of() for _ in range(3)]
    for n, table in enumerate(tables):
        await table.extend(numbers(20 * n, 20 * n + 20))

    async def work(client):
        batch = await client.take("t", 10)
        await client.release("t", batch.ids)
        batches = [await client.take("t", 10) for _ in range(3)]
        await client.ack("t", np.concatenate([batch.ids for batch in batches]))
        return [n for batch in batches for n in batch["n"].tolist()]

    async with (
        servers_of(tables) as addresses,
        ReplayClient(addresses) as one,
        ReplayClient(addresses) as other,
    ):
        first, second = await asyncio.gather(work(one), work(other))
        assert sorted(first + second) == list(range(60))
        assert await one.size("t") == 0


async def test_without_replacement_no_row_comes_twice():
    async with sharded(filled(SIZES)) as client:
        batch = await client.sample("t", sum(SIZES), replace=False)
    assert sorted(batch["n"]) == list(range(sum(SIZES)))


async def test_windows_and_groups_stay_whole():
    tables = [table_of() for _ in range(2)]
    for n, table in enumerate(tables):
        table.buffer.extend({"n": np.arange(20) + 100 * n, "g": np.arange(20) // 5})
    async with sharded(tables) as client:
        windows = await client.sample_windows("t", 64, length=3, by="g")
        padded = await client.sample_windows("t", 64, length=8, by="g", pad=True)
        groups = await client.sample_groups("t", 32, by="g")
    assert (np.diff(windows["n"]) == 1).all()
    assert set(windows["n"][:, 0] // 100) == {0, 1}
    assert ((padded.ids == -1) == ~padded.mask).all()
    assert len(groups) == 32
    assert all(np.diff(group["n"]).tolist() == [1] * 4 for group in groups)


async def test_transitions_and_rows_of_any_length_are_joined():
    tables = [Table(rbcore.TransitionBuffer(50)) for _ in range(2)]
    for n, table in enumerate(tables):
        for obs in range(100 * n, 100 * n + 10):
            table.buffer.add(step(obs))
    async with sharded(tables) as client:
        batch = await client.sample("t", 64)
    np.testing.assert_array_equal(batch["next_obs"], batch["obs"] + 1)
    assert set(batch["obs"][:, 0] // 100) == {0, 1}

    schema = {"n": "int64", "ids": ("int32", (None,)), "say": str}
    tables = [table_of(schema=schema) for _ in range(2)]
    for n in range(10):
        tables[n % 2].buffer.add({"n": n, "ids": np.full(n, n, np.int32), "say": "é" * n})
    async with sharded(tables) as client:
        batch = await client.sample("t", 64)
        for each in batch, await client.get("t", batch.ids):
            assert [row.tolist() for row in each["ids"]] == [[n] * n for n in batch["n"]]
            assert each["say"] == ["é" * n for n in batch["n"]]


async def test_batches_are_drawn_ahead_but_never_show_a_deleted_row():
    tables = filled([5, 5])
    async with sharded(tables, prefetch=2) as client:
        await client.sample("t", 32)
        batch = await client.sample("t", 32)
        await until(lambda: sum(table.rows_sampled for table in tables) == 4 * 32)
        await client.delete("t", batch.ids[:1])
        for _ in range(4):
            assert batch.ids[0] not in (await client.sample("t", 32)).ids


async def test_a_draw_that_could_never_be_met_is_refused():
    async with sharded([queue_of(10), queue_of(10)]) as client:
        with pytest.raises(ValueError, match="10"):
            await client.take("t", 21)
    async with sharded(filled([3, 3])) as client:
        with pytest.raises(ValueError, match="Queue"):
            await client.take("t", 2)
        with pytest.raises(KeyError, match="no table 'other'"):
            await client.sample("other", 2)


async def test_shards_whose_first_rows_differ_are_never_cast_into_one_batch():
    tables = [table_of(), table_of()]
    async with sharded(tables) as client:
        await tables[0].extend({"n": np.arange(5)})
        await tables[1].extend({"n": np.arange(5.0)})
        with pytest.raises(rbcore.SchemaError, match="different schemas"):
            await client.sample("t", 200)
