import asyncio

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rbcore
from rbcore.service import MinSize, SamplesPerInsert, Table
from tests.rbcore.service.rig import cancel, held, numbers, step, table_of
from tests.waiting import until


async def test_table_has_the_buffers_calls():
    table = table_of(sampler=rbcore.Prioritized(alpha=1.0))
    assert await table.add({"n": 0}, priority=0.0) == 0
    ids = await table.extend(numbers(1, 4), priorities=[1, 1, 1])
    assert ids.tolist() == [1, 2, 3]
    await table.update([1], {"n": [10]})
    await table.delete([2])
    await table.update_priorities([3], [0.0])
    assert (await table.sample(5))["n"].tolist() == [10] * 5
    assert (await table.get([3]))["n"].tolist() == [3]
    assert (len(table), table.rows_inserted, table.rows_sampled) == (3, 4, 5)
    await table.clear()
    assert len(table.buffer) == 0


async def test_sampler_waits_for_min_size():
    table = table_of(limiter=MinSize(3))
    await table.extend(numbers(0, 2))
    with pytest.raises(TimeoutError, match=r"MinSize\(3\).*holds 2 rows"):
        await table.sample(1, timeout=0.01)
    sample = asyncio.create_task(table.sample(4))
    await until(lambda: table._gate.waiters)
    await table.add({"n": 2})
    assert len((await sample).ids) == 4


async def test_sampler_waits_while_every_priority_is_zero():
    table = table_of(sampler=rbcore.Prioritized())
    await table.add({"n": 7}, priority=0)
    with pytest.raises(TimeoutError, match="only 0 of its rows can be drawn"):
        await table.sample(1, timeout=0)
    sample = asyncio.create_task(table.sample(1))
    await until(lambda: table._gate.waiters)
    await table.update_priorities([0], [1])
    assert (await sample)["n"].tolist() == [7]


async def test_limiter_holds_back_whichever_side_is_ahead():
    table = table_of(limiter=SamplesPerInsert(2, min_size=5))
    with pytest.raises(TimeoutError, match=r"5 of 8 rows were added.*SamplesPerInsert\(2,"):
        await table.extend(numbers(0, 8), timeout=0.01)
    await table.sample(20)
    with pytest.raises(TimeoutError, match="10 more may be added and 0 more drawn"):
        await table.sample(1, timeout=0.01)
    assert held(table) == [0, 1, 2, 3, 4]


async def test_held_back_step_keeps_its_stream_and_gets_its_id():
    buffer = rbcore.TransitionBuffer(10, n_step=2, gamma=1.0)
    table = Table(buffer, limiter=SamplesPerInsert(1, min_size=1))
    await table.add(step(0, reward=1), stream=3)
    add = asyncio.create_task(table.add(step(1, reward=10), stream=3))
    await until(lambda: table._gate.feeds)
    await table.sample(1)
    assert await add == 1
    assert held(table, "reward") == [11, 10]


async def test_cancelled_waits_leave_nothing_behind():
    table = table_of(limiter=SamplesPerInsert(1, min_size=2))
    sample = asyncio.create_task(table.sample(1))
    await until(lambda: table._gate.waiters)
    await cancel(sample)
    await table.extend(numbers(0, 2))
    add = asyncio.create_task(table.add({"n": 2}))
    await until(lambda: table._gate.feeds)
    await cancel(add)
    await table.sample(2)
    assert (table.rows_inserted, table.rows_sampled) == (2, 2)


async def test_sampler_that_is_cancelled_as_its_turn_comes_passes_it_on():
    table = table_of(max_uses=1)
    first, second = (asyncio.create_task(table.sample(1)) for _ in range(2))
    await until(lambda: len(table._gate.waiters) == 2)
    await table.add({"n": 7})
    await cancel(first)
    assert (await second)["n"].tolist() == [7]


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        (table_of(limiter=SamplesPerInsert(2, min_size=4)), {}, "never allow a batch of 17"),
        (table_of(16), {"replace": False}, "capacity 16.*replace=False"),
        (table_of(8, max_uses=2), {}, "capacity 8.*max_uses=2"),
        (table_of(), {"beta": float("nan")}, "beta"),
        (table_of(), {"timeout": -1}, "timeout"),
    ],
)
async def test_impossible_batch_is_refused_at_once(table, arguments, message):
    with pytest.raises(ValueError, match=message):
        await table.sample(17, **arguments)


async def test_writers_pass_the_limiter_only_as_far_as_a_waiting_batch_needs():
    table = table_of(limiter=SamplesPerInsert(10, min_size=2))
    extend = asyncio.create_task(table.extend(numbers(0, 100)))
    await until(lambda: len(table) == 2)
    batch = await table.sample(7, replace=False)
    assert sorted(batch["n"]) == list(range(7))
    assert table.rows_inserted == 7
    await cancel(extend)


async def test_writers_refill_a_cleared_table():
    table = table_of(limiter=SamplesPerInsert(1, min_size=3))
    await table.extend(numbers(0, 3))
    await table.clear()
    await table.extend(numbers(3, 6), timeout=0)
    assert set((await table.sample(2))["n"]) <= {3, 4, 5}


async def test_small_batches_do_not_starve_a_large_one():
    table = table_of(limiter=SamplesPerInsert(1, min_size=1, tolerance=4))
    await table.add({"n": 0})
    large = asyncio.create_task(table.sample(8))
    await until(lambda: table._gate.waiters)
    small = asyncio.create_task(table.sample(1))
    await until(lambda: len(table._gate.waiters) == 2)
    await table.extend(numbers(1, 4))
    await large
    assert not small.done()
    await table.add({"n": 4})
    await small


@settings(max_examples=60)
@given(
    ratio=st.sampled_from([0.1, 0.5, 1, 2.5, 8]),
    min_size=st.integers(1, 12),
    slack=st.floats(1, 4),
    shares=st.lists(st.floats(0, 1), min_size=1, max_size=3),
    chunks=st.lists(st.integers(1, 40), min_size=1, max_size=3),
)
def test_ratio_holds_and_nobody_deadlocks(ratio, min_size, slack, shares, chunks):
    tolerance = max(ratio * min_size, 1) * slack
    table = table_of(limiter=SamplesPerInsert(ratio, min_size=min_size, tolerance=tolerance))

    def check():
        ahead = ratio * table.rows_inserted - table.rows_sampled
        assert -tolerance - 1e-9 <= ahead <= tolerance + ratio

    async def write(rows):
        while True:
            await table.extend(numbers(0, rows))
            check()

    async def draw(rows):
        for _ in range(10):
            await table.sample(rows)
            check()

    async def main():
        async with asyncio.TaskGroup() as group:
            writers = [group.create_task(write(rows)) for rows in chunks]
            await asyncio.gather(*(draw(max(1, int(2 * tolerance * s))) for s in shares))
            for writer in writers:
                writer.cancel()

    asyncio.run(main())


async def test_tight_sampling_loop_lets_other_tasks_run():
    table = table_of()
    await table.add({"n": 0})
    other = asyncio.create_task(asyncio.sleep(0))
    for _ in range(200_000):
        await table.sample(1)
        if other.done():
            break
    assert other.done()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: MinSize(0), ValueError, "at least 1"),
        (lambda: MinSize(1.5), TypeError, "whole number"),
        (lambda: SamplesPerInsert(0), ValueError, "above 0"),
        (lambda: SamplesPerInsert(np.inf), ValueError, "finite"),
        (lambda: SamplesPerInsert(8, tolerance=2), ValueError, "at least 8"),
        (lambda: table_of(10, MinSize(11)), ValueError, "capacity of 10"),
        (lambda: table_of(10, limiter=5), TypeError, "limiter must be"),
        (lambda: Table([]), TypeError, "ReplayBuffer"),
    ],
)
def test_bad_settings_are_explained(make, error, message):
    with pytest.raises(error, match=message):
        make()
