import asyncio

import numpy as np
import pytest

import rbcore
from rbcore.service import Queue, ReplayClient, ReplayServer, SamplesPerInsert, Table
from tests.rbcore.service.rig import LOOPBACK, numbers, served, table_of
from tests.waiting import until


def queue_of(capacity, size=None):
    return table_of(capacity, Queue(size), sampler=rbcore.Fifo(), max_uses=1)


def episodes(values):
    return {"n": np.arange(len(values)), "episode": np.array(values)}


@pytest.mark.parametrize("size", [None, 5])
async def test_a_queue_gives_each_row_once_and_in_order(size):
    table, drawn = queue_of(7, size), []
    async with served(table) as (_, client):
        await client.extend("t", numbers(0, 200))
        while len(drawn) < 200:
            drawn += (await table.sample(4))["n"].tolist()
            assert len(table) <= (size or 7)
    assert drawn == list(range(200))


async def test_a_queue_with_too_few_rows_does_not_claim_to_be_full():
    table = queue_of(4)
    await table.add({"n": 0})
    with pytest.raises(TimeoutError, match="only whole batches") as caught:
        await table.take(2, timeout=0)
    assert "full" not in str(caught.value)


async def test_a_queue_does_not_overwrite_its_oldest_row_when_later_ones_go():
    table = queue_of(4)
    ids = await table.extend(numbers(0, 4))
    await table.delete(ids[1:3])
    await table.extend(numbers(4, 6), timeout=0)
    with pytest.raises(TimeoutError, match=r"Queue\(\).*a full queue"):
        await table.add({"n": 6}, timeout=0)
    oldest = await table.sample(1)
    assert (oldest["n"].tolist(), oldest.ids.tolist()) == ([0], [ids[0]])
    await table.add({"n": 6}, timeout=0)
    assert (await table.sample(4))["n"].tolist() == [3, 4, 5, 6]


def test_a_queue_refuses_a_buffer_that_it_cannot_work_with():
    fifo = {"sampler": rbcore.Fifo(), "max_uses": 1}
    for buffer, fix in [
        (rbcore.ReplayBuffer(9, max_uses=1), r"sampler=rbcore\.Fifo\(\), max_uses=1"),
        (rbcore.ReplayBuffer(9, sampler=rbcore.Fifo()), "max_uses=1"),
        (rbcore.ReplayBuffer(4, **fifo), "larger buffer"),
        (rbcore.TransitionBuffer(9, frame_stack=2, **fifo), "frame_stack=1"),
    ]:
        with pytest.raises(ValueError, match=fix):
            Table(buffer, limiter=Queue(5))


async def test_the_limiter_is_charged_the_rows_of_windows_and_groups():
    table = table_of()
    await table.extend(episodes([0, 0, 0]))
    await table.sample_windows(2, length=2, by="episode")
    assert table.rows_sampled == 4
    await table.sample_groups(2, by="episode")
    assert table.rows_sampled == 10
    await table.sample_windows(3, length=5, by="episode", pad=True, replace=False)
    assert table.rows_sampled == 16


async def test_groups_that_pass_the_tolerance_are_paid_back_before_the_next_draw():
    table = table_of(limiter=SamplesPerInsert(1, min_size=4))
    await table.extend(episodes([0] * 4))
    await table.sample_groups(3, by="episode")  # 12 rows, where 8 were allowed
    await table.extend(episodes([1] * 4), timeout=0)
    with pytest.raises(TimeoutError):
        await table.sample(1, timeout=0)
    await table.extend(episodes([1]), timeout=0)
    await table.sample(1, timeout=0)


async def test_what_could_never_be_drawn_is_refused_at_once():
    table = table_of(10, SamplesPerInsert(1, tolerance=8))
    await table.extend(episodes([0, 0]))
    for call, message in [
        (table.sample_windows(1, length=11, by="episode"), "capacity 10 can never"),
        (table.sample_windows(9, length=2, by="episode"), "twice its tolerance"),
        (table.sample_groups(11, by="episode", replace=False), "replace=False"),
        (table.sample_groups(1, by="epsiode"), "epsiode"),
        (queue_of(9, 3).sample(4), r"Queue\(3\) can never"),
    ]:
        with pytest.raises(ValueError, match=message):
            await call
    with pytest.raises(TypeError, match="ReplayBuffer"):
        await Table(rbcore.TransitionBuffer(5)).sample_groups(1, by="episode")


async def test_a_bad_field_that_shows_only_later_fails_the_sampler_and_not_the_writer():
    table = table_of()
    sample = asyncio.create_task(table.sample_groups(1, by="missing"))
    await until(lambda: table._gate.waiters)
    await table.extend(episodes([0]))
    with pytest.raises(rbcore.SchemaError, match="missing"):
        await sample


async def test_groups_belong_to_their_writer():
    table = table_of()
    async with served(table) as (server, first), ReplayClient(server.address) as second:
        for n in range(3):
            for base, client in ((0, first), (10, second)):
                await client.add("t", {"n": base + n, "episode": 0})
                await client.flush()
        groups = await first.sample_groups("t", 2, by="episode", replace=False)
        windows = await second.sample_windows("t", 2, length=3, by="episode", replace=False)
    expected = [[0, 1, 2], [10, 11, 12]]
    assert sorted(group["n"].tolist() for group in groups) == expected
    assert sorted(windows["n"].tolist()) == expected


@pytest.mark.parametrize("max_uses", [None, 1])
async def test_groups_too_large_to_send_are_refused_and_use_up_nothing(max_uses):
    table = table_of(max_uses=max_uses)
    await table.extend(episodes([0] * 1000))
    async with served(table, {"max_message_bytes": 16384}) as (_, client):
        with pytest.raises(ValueError, match="max_message_bytes"):
            await client.sample_groups("t", 1, by="episode")
    assert (len(table), table.rows_sampled) == (1000, 0)


async def test_a_slow_writers_unfinished_window_does_not_block_a_queue():
    table = queue_of(16)

    async def write(client, values):
        for value in values:
            await client.add("t", {"x": value, "e": value // 4})
        await client.flush()

    async def window():
        return (await table.sample_windows(1, length=4, by="e"))["x"][0].tolist()

    async with (
        ReplayServer(LOOPBACK, {"t": table}) as server,
        ReplayClient(server.address) as slow,
        ReplayClient(server.address) as fast,
    ):
        await write(slow, [0, 1])
        writing = asyncio.create_task(write(fast, range(100)))
        assert [await window() for _ in range(25)] == np.arange(100).reshape(25, 4).tolist()
        await writing
        writing = asyncio.create_task(write(slow, [2, 3]))
        assert await window() == [0, 1, 2, 3]
        await writing
        assert len(table) == 0


async def test_rows_that_a_queue_moves_keep_the_gap_of_a_deleted_row():
    table = queue_of(8)
    ids = await table.extend({"x": [0, 1, 2], "e": [0, 0, 0]})
    await table.delete(ids[1:2])
    writing = asyncio.create_task(table.extend({"x": np.arange(10, 30), "e": np.ones(20, int)}))
    drawn = [await table.sample_windows(1, length=2, by="e") for _ in range(10)]
    await writing
    assert [x for batch in drawn for x in batch["x"][0]] == list(range(10, 30))
    assert (await table.sample(2))["x"].tolist() == [0, 2]
