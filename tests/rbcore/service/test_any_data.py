"""Every kind of field and storage through tables, both clients, the journal and restarts."""

import asyncio

import numpy as np
import pytest

import rbcore
from rbcore.service import BlockingReplayClient, Queue, ReplayClient, ReplayServer, Table
from tests.rbcore.service.rig import LOOPBACK, Site, cancel, raw_client, served, step, table_of
from tests.rbcore.test_against_oracles import AnyLength, columns_of, row_of
from tests.rbcore.test_any_data import FIELDS

SCHEMA = FIELDS | {"episode": "int64"}


def row(n):
    return {
        "tokens": AnyLength([n] * (n * 37 % 200)),
        "graph": {"nodes": AnyLength([[0.5, n % 100]] * (n % 3))},
        "text": "é🙂" * (n % 30),
        "png": bytes(range(n % 70)),
        "state": [n % 100] * 20,
        "episode": n // 5,
    }


def rows_in(*batches):
    return [row_of(batch, index) for batch in batches for index in range(len(batch.ids))]


def numbered(*numbers):
    return columns_of([row(n) for n in range(*numbers)])


@pytest.fixture(params=["memory", "compressed on disk"])
def storage(request, tmp_path):
    other = {"compress": ["tokens", "text", "state"], "storage_dir": tmp_path}
    return {} if request.param == "memory" else other


async def test_a_client_gets_what_the_table_does(storage):
    table = table_of(schema=SCHEMA, sampler=rbcore.Prioritized(), **storage)
    async with served(table) as (_, client):
        for n in range(20):
            await client.add("t", row(n), priority=n + 1)
        await client.extend("t", numbered(20, 600))
        ids = await client.ids("t")
        assert ids.tolist() == (await table.ids()).tolist()
        assert await client.priorities("t", ids[:3]) == pytest.approx([1, 2, 3])
        expected = dict(zip(ids.tolist(), map(row, range(600)), strict=True))
        assert rows_in(*[b async for b in client.scan("t", 77)]) == list(expected.values())
        assert rows_in(*[b async for b in table.scan(77)]) == list(expected.values())

        await client.update("t", ids[:2], numbered(900, 902))
        expected |= {ids[0]: row(900), ids[1]: row(901)}
        batches = [await client.sample("t", size) for size in (8, 8, 3, 11, 8)]
        batches += [
            await client.get("t", ids[:3]),
            *await client.sample_groups("t", 2, by="episode"),
        ]
        for batch in batches:
            assert rows_in(batch) == [expected[i] for i in batch.ids]

        windows = await client.sample_windows("t", 9, length=2, by="episode", stride=2, burn_in=1)
        assert not windows.mask.all()
        for index, row_id in np.ndenumerate(windows.ids):
            assert row_id == -1 or row_of(windows, index, 3) == expected[row_id]
        await client.update_priorities("t", windows.ids, np.full((9, 3), 5.0))
        assert await client.priorities("t", windows.ids[:, 1]) == pytest.approx([5] * 9)
    assert table.buffer.stale_updates == 0


async def test_a_blocking_client_writes_and_scans_steps():
    table = Table(rbcore.TransitionBuffer(99, n_step=2, compress=["obs"]))

    def act(address):
        with BlockingReplayClient(address) as client:
            for n in range(12):
                client.add("t", step(n // 2) | {"note": "x" * n}, stream=n % 2)
            return list(client.scan("t", 5)), client.sample_windows("t", 4, length=3)

    async with ReplayServer(LOOPBACK, {"t": table}) as server:
        batches, windows = await asyncio.to_thread(act, server.address)
    assert [note for batch in batches for note in batch["note"]] == ["x" * n for n in range(12)]
    assert (np.concatenate([batch.streams for batch in batches]) % 2).tolist() == [0, 1] * 6
    assert (np.diff(windows["obs"][..., 0]) == 1).all()
    assert (np.diff(np.reshape([len(note) for note in windows["note"]], (4, 3))) == 2).all()


@pytest.mark.parametrize("how", ["crash", "stop"])
async def test_a_restart_keeps_the_rows_whatever_the_new_storage(tmp_path, storage, how):
    storages = iter([storage, {"compress": ["png"]}, storage])

    def make():
        return {"t": table_of(schema=SCHEMA, **next(storages))}

    async with Site(tmp_path, make) as site, ReplayClient(site.address) as client:
        await client.extend("t", numbered(50))
        await client.update("t", (await client.ids("t"))[:1], numbered(99, 100))
        await site.restart(how)
        await site.table.extend(numbered(50, 60))
        await site.table.flush()
        await site.restart(how)
        assert rows_in(*[b async for b in client.scan("t")]) == list(map(row, [99, *range(1, 60)]))


async def test_the_journal_repeats_which_rows_gave_way(tmp_path):
    def make():
        return {"t": table_of(schema=SCHEMA, capacity_bytes=3000, compress=["tokens"])}

    async with Site(tmp_path, make) as site, ReplayClient(site.address) as client:
        await client.extend("t", numbered(200))
        before = [batch async for batch in client.scan("t")]
        await site.restart()
        assert rows_in(*[b async for b in client.scan("t")]) == rows_in(*before)
    assert rows_in(*before) == list(map(row, range(200 - len(before[0].ids), 200)))
    assert len(before[0].ids) < 100


async def test_writers_wait_for_a_queues_bytes_and_lose_nothing():
    buffer = rbcore.ReplayBuffer(
        1000, schema=SCHEMA, capacity_bytes=5000, sampler=rbcore.Fifo(), max_uses=1
    )
    table = Table(buffer, limiter=Queue())
    async with served(table) as (server, learner), ReplayClient(server.address) as actor:
        await actor.extend("t", numbered(120))
        with pytest.raises(TimeoutError, match="capacity_bytes=5,000"):
            await actor.flush(timeout=0.2)
        assert 0 < len(table) < 20
        got = []
        for _ in range(30):
            got.append(await learner.take("t", 4, timeout=10))
            await learner.ack("t", got[-1].ids)
    assert rows_in(*got) == list(map(row, range(120)))


async def test_a_draw_that_needs_more_than_a_queues_bytes_is_still_met():
    buffer = rbcore.ReplayBuffer(99, capacity_bytes=100, sampler=rbcore.Fifo(), max_uses=1)
    table = Table(buffer, limiter=Queue())
    writing = asyncio.create_task(table.extend({"x": [bytes([n]) * 60 for n in range(9)]}))
    assert (await table.sample(4, timeout=10))["x"] == [bytes([n]) * 60 for n in range(4)]
    await cancel(writing)


async def test_a_draw_over_the_message_limit_is_refused_and_uses_no_row():
    table = table_of(schema={"x": bytes, "g": "int8"}, sampler=rbcore.Fifo(), max_uses=1)
    await table.extend({"x": [bytes(100_000)] * 30, "g": [0] * 30})
    async with served(table, max_message_bytes=1 << 20) as (_, client):
        ids = await client.ids("t")
        for call in (
            client.sample("t", 20),
            client.get("t", ids),
            client.sample_windows("t", 1, length=20, by="g"),
            client.sample_groups("t", 1, by="g"),
            anext(client.scan("t")),
        ):
            with pytest.raises(ValueError, match="max_message_bytes is 1048576"):
                await call
        with pytest.raises(rbcore.SchemaError, match=r"'x'.*max_message_bytes"):
            await client.add("t", {"x": bytes(1 << 20), "g": 0})
        assert len(table) == 30
        await client.extend("t", {"x": [bytes([7]) * 300_000] * 20, "g": [0] * 20})
        assert (await client.sample("t", 2)).ids.tolist() == ids[:2].tolist()
        assert await client.size("t") == 48


async def test_a_client_of_the_first_release_is_told_to_upgrade():
    async with served(table_of(schema=SCHEMA)) as (server, _), raw_client(server) as channel:
        await channel.send(("call", 1, "open", ("t", None)))
        assert "Upgrade the client" in (await channel.recv())[3]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"capacity": 8}, {"capacity": 20}),
        ({"max_uses": 2}, {"max_uses": 3}),
        ({"max_uses": 2}, {}),
        ({}, {"max_uses": 1}),
    ],
)
async def test_a_snapshot_is_restored_under_other_limits_that_lose_no_row(tmp_path, before, after):
    limits = iter([before, after])

    def make():
        return {"t": table_of(**{"capacity": 8} | next(limits))}

    async with Site(tmp_path, make, journal=False) as site:
        await site.table.extend({"n": np.arange(11)})
        await site.table.sample(3, replace=False)
        await site.restart("stop")
        await site.table.extend({"n": np.arange(11, 3 + site.table.buffer.capacity)})
        held = np.concatenate([batch["n"] async for batch in site.table.scan()])
        assert held.tolist() == list(range(3, 3 + site.table.buffer.capacity))


@pytest.mark.parametrize("after", [{"capacity": 4, "max_uses": 2}, {"capacity": 8, "max_uses": 1}])
async def test_limits_that_would_lose_a_row_are_refused(tmp_path, after):
    async with ReplayServer(
        LOOPBACK, {"t": (table := table_of(8, max_uses=2))}, snapshot_dir=tmp_path
    ):
        await table.extend({"n": np.arange(8)})
        await table.sample(1)
    with pytest.raises(rbcore.SnapshotError, match=r"capacity|max_uses"):
        await ReplayServer(LOOPBACK, {"t": table_of(**after)}, snapshot_dir=tmp_path).__aenter__()
