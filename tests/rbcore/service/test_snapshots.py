import asyncio
import errno
import json
import shutil
import threading
import zlib
from pathlib import Path

import anyio
import numpy as np
import pytest

import rbcore
from rbcore import _snapshot
from rbcore.service import ReplayClient, ReplayServer, SamplesPerInsert, Table
from rbcore.service._table.saving import restore_table, save_table
from rbcore.service._weights.limits import Limits
from rbcore.service._weights.store import WeightStore
from tests.rbcore.service.rig import LOOPBACK, cancel, held, numbers, served, step, table_of
from tests.waiting import PATIENCE, until

FIXTURE = Path(__file__).parents[2] / "fixtures" / "server-v1.snapshot"


def keeping(folder, table, **options):
    return ReplayServer(LOOPBACK, {"t": table}, snapshot_dir=folder, **options)


async def save_ten_rows(folder):
    table = table_of()
    async with keeping(folder, table) as server:
        await table.extend(numbers(0, 10))
        await table.sample(3)
        await server.publish("policy", 1.0)
    return folder / "server.snapshot"


async def restored_rows(folder):
    table = table_of()
    async with keeping(folder, table):
        return held(table)


@pytest.fixture
def slow_disk(monkeypatch):
    """Keeps each save from writing its first byte until the event is set."""
    go, write = threading.Event(), _snapshot.Frozen.write

    def wait_and_write(frozen, file):
        assert go.wait(PATIENCE), "the loop was blocked"
        write(frozen, file)

    monkeypatch.setattr(_snapshot.Frozen, "write", wait_and_write)
    yield go
    go.set()


def fill_the_disk(patch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(_snapshot.SnapshotWriter, "finish", fail)


@pytest.mark.parametrize("source", ["fresh", "fixture"])
async def test_rows_counts_and_versions_come_back_in_the_same_buffer(tmp_path, source):
    if source == "fresh":
        await save_ten_rows(tmp_path)
    else:
        shutil.copy(FIXTURE, tmp_path / "server.snapshot")
    buffer = rbcore.ReplayBuffer(1000)
    table = Table(buffer)
    async with keeping(tmp_path, table) as server:
        assert (len(buffer), table.rows_inserted, table.rows_sampled) == (10, 10, 3)
        assert held(table) == list(range(10))
        assert await server.publish("policy", 2.0) == 2


@pytest.mark.parametrize("how", ["asyncio", "anyio", "error"])
async def test_an_interrupted_idle_server_keeps_its_ten_rows(tmp_path, how):
    table, scope, threads = table_of(), anyio.CancelScope(), threading.active_count()

    async def serve():
        with scope:
            async with keeping(tmp_path, table):
                await table.extend(numbers(0, 10))
                await asyncio.sleep(0 if how == "error" else 1e6)
                raise LookupError

    task = asyncio.create_task(serve())
    await until(lambda: len(table))
    {"asyncio": task.cancel, "anyio": scope.cancel, "error": lambda: None}[how]()
    await asyncio.gather(task, return_exceptions=True)
    assert threading.active_count() <= threads
    assert await restored_rows(tmp_path) == list(range(10))


async def test_the_timer_saves(tmp_path):
    table = table_of()
    await table.extend(numbers(0, 4))
    async with keeping(tmp_path / "a", table, snapshot_interval=0.01) as server:
        await until(lambda: server.status()["snapshots"]["age_seconds"] is not None)
        (tmp_path / "b").mkdir()
        shutil.copy(tmp_path / "a" / "server.snapshot", tmp_path / "b")
    assert await restored_rows(tmp_path / "b") == [0, 1, 2, 3]


async def test_an_interval_of_zero_saves_only_at_the_end(tmp_path):
    table = table_of()
    await table.extend(numbers(0, 4))
    async with keeping(tmp_path, table, snapshot_interval=0) as server:
        assert server.status()["snapshots"]["interval_seconds"] is None
    assert await restored_rows(tmp_path) == [0, 1, 2, 3]


async def test_a_save_stops_nobody_and_holds_one_moment_of_all_tables(tmp_path, slow_disk):
    def tables():
        return {"t": table_of(sampler=rbcore.Prioritized()), "other": table_of()}

    live, again = tables(), tables()
    async with (
        ReplayServer(LOOPBACK, live, snapshot_dir=tmp_path / "live") as server,
        ReplayClient(server.address) as client,
    ):
        ids = await live["t"].extend(numbers(0, 4))
        await live["other"].add({"n": 6})
        save = asyncio.create_task(server.snapshot())
        await until(lambda: live["t"].buffer._core.is_frozen)
        await client.update("t", ids[:1], {"n": [50]}, timeout=0)
        await client.update_priorities("t", ids, [1, 0, 0, 0], timeout=0)
        assert (await client.sample("t", 2, timeout=0))["n"].tolist() == [50, 50]
        await live["t"].add({"n": 5}, timeout=0)
        await client.add("other", {"n": 7})
        await client.flush(timeout=0)
        assert not save.done()
        slow_disk.set()
        shutil.copy(await save, tmp_path)
        assert (held(live["t"]), held(live["other"])) == ([50, 1, 2, 3, 5], [6, 7])
    async with ReplayServer(LOOPBACK, again, snapshot_dir=tmp_path):
        assert (held(again["t"]), held(again["other"])) == ([0, 1, 2, 3], [6])


async def test_writers_that_outrun_a_save_wait_and_no_later_call_passes_them(tmp_path, slow_disk):
    def rows(value):
        return {"n": np.full(400, value), "x": np.zeros((400, 100_000), np.uint8)}

    table = table_of(400)
    async with served(table, {"snapshot_dir": tmp_path, "queue_bytes": 1 << 27}) as (
        server,
        client,
    ):
        await table.extend(rows(1))
        save = asyncio.create_task(server.snapshot())
        await until(lambda: table.buffer._core.is_frozen)
        await client.extend("t", rows(2))
        clearing = asyncio.create_task(client.clear("t"))
        await until(lambda: server.status()["clients"][0]["rows_waiting"] > 300)
        assert server.status()["tables"]["t"]["waiting"] == "writers wait for the disk"
        assert 400 < table.rows_inserted <= 400 + 400 // 4
        assert len((await table.sample(8, timeout=0))["n"]) == 8
        slow_disk.set()
        await asyncio.gather(save, clearing)
        assert (table.rows_inserted, len(table)) == (800, 0)


async def test_a_folder_that_was_removed_is_made_again_and_locked(tmp_path):
    table, folder = table_of(), tmp_path / "saved"
    async with keeping(folder, table) as server:
        await table.extend(numbers(0, 3))
        shutil.rmtree(folder)
        assert (await server.snapshot()).exists()
        with pytest.raises(OSError, match="another server"):
            await restored_rows(folder)
    assert await restored_rows(folder) == [0, 1, 2]


async def test_a_failed_save_leaves_the_last_one_and_the_server_running(tmp_path, monkeypatch):
    path = await save_ten_rows(tmp_path)
    before, table = path.read_bytes(), table_of()
    async with keeping(tmp_path, table) as server:
        with monkeypatch.context() as patch:
            fill_the_disk(patch)
            with pytest.raises(OSError, match="No space"):
                await server.snapshot()
        assert path.read_bytes() == before
        assert "No space" in server.status()["snapshots"]["error"]
        await table.add({"n": 10})
    assert await restored_rows(tmp_path) == list(range(11))


async def test_a_failed_last_save_is_raised_unless_it_would_hide_an_error(tmp_path, monkeypatch):
    fill_the_disk(monkeypatch)
    with pytest.raises(OSError, match="No space"):
        await save_ten_rows(tmp_path)
    with pytest.raises(LookupError):
        async with keeping(tmp_path, table_of()):
            raise LookupError


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data.replace(b"aionet-server 1", b"aionet-server 2"),
        lambda data: b"aionet-server 1 %08x []\n" % zlib.crc32(b"[]"),
        lambda data: data + b"\0",
        lambda data: data.replace(b"policy", b"polich"),
        lambda data: data[:-30] + bytes([data[-30] ^ 1]) + data[-29:],
    ],
)
async def test_a_damaged_snapshot_refuses_to_start_and_is_kept(tmp_path, damage):
    path = await save_ten_rows(tmp_path)
    path.write_bytes(damaged := damage(path.read_bytes()))
    table = table_of()
    with pytest.raises(rbcore.SnapshotError, match=r"cannot load .*server\.snapshot"):
        await keeping(tmp_path, table).__aenter__()
    assert (path.read_bytes(), len(table), table.rows_inserted) == (damaged, 0, 0)


async def test_a_snapshot_that_does_not_fit_refuses_to_start(tmp_path):
    await save_ten_rows(tmp_path)
    filled = table_of()
    await filled.add({"n": 1})
    for tables, message in [
        ({"t": table_of(5)}, "table 't'.*capacity is 1000"),
        ({"u": table_of()}, "table 't', which this server lacks"),
        ({"t": filled}, r"server\.snapshot.*already holds 1 rows"),
    ]:
        with pytest.raises(rbcore.SnapshotError, match=message):
            await ReplayServer(LOOPBACK, tables, snapshot_dir=tmp_path).__aenter__()
    assert held(filled) == [1]
    assert await restored_rows(tmp_path) == list(range(10))


async def test_two_servers_cannot_share_a_folder(tmp_path):
    async with keeping(tmp_path, table_of()):
        with pytest.raises(OSError, match="another server"):
            await keeping(tmp_path, table_of()).__aenter__()


@pytest.mark.parametrize("start", ["empty", "filled", "snapshot"])
async def test_ids_from_an_earlier_server_hit_no_row(tmp_path, start):
    old = np.empty(0, np.int64)
    for _ in range(3):
        table = table_of(20)
        if start == "filled":
            table.buffer.extend(numbers(0, 10))
        options = {"snapshot_dir": tmp_path} if start == "snapshot" else {}
        async with served(table, options) as (_, client):
            await table.extend(numbers(0, 10))
            size, stale = len(table), table.buffer.stale_updates
            await client.delete("t", old)
            assert (await client.size("t"), table.buffer.stale_updates) == (size, stale + len(old))
            batch = await client.sample("t", size, replace=False)
            assert (await client.get("t", batch.ids))["n"].tolist() == batch["n"].tolist()
            old = np.concatenate([old, batch.ids])


async def test_ids_of_a_buffer_that_was_filled_first_stay_valid():
    table = table_of()
    ids = table.buffer.extend(numbers(0, 3))
    async with served(table) as (_, client):
        assert (await table.get(ids))["n"].tolist() == [0, 1, 2]
        assert (await client.get("t", ids))["n"].tolist() == [0, 1, 2]


async def test_a_restore_closes_the_streams_of_old_writers(tmp_path):
    table, again = (Table(rbcore.TransitionBuffer(10)) for _ in range(2))
    async with served(table) as (_, client):
        await client.add("t", step(0))
        await client.flush()
        await save_table(table, tmp_path / "table")
        assert table.buffer._core.owners()
    await restore_table(again, tmp_path / "table")
    assert (len(again), again.rows_inserted) == (1, 1)
    assert not again.buffer._core.owners()


@pytest.mark.parametrize(("restored", "seen"), [(False, 1), (False, 57), (True, 57)])
async def test_a_version_from_an_earlier_server_does_not_wait_for_ever(restored, seen):
    store = WeightStore(Limits())
    if restored:
        store.restore({"policy": 50})
    await store.publish("policy", 7)
    await store.wait("policy", seen, inherited=not restored)
    assert store.newest("policy")[:2] == (seen + 1, 7)


async def test_the_status_says_who_waits_for_whom():
    table = table_of(limiter=SamplesPerInsert(1, tolerance=4))
    async with served(table, name="actor") as (server, client):
        sample = asyncio.create_task(table.sample(2))
        await until(lambda: table._gate.waiters)
        status = server.status()["tables"]["t"]
        assert status["waiting"] == "samplers wait for writers"
        assert status["waiting_samplers"] == ["local"]
        await cancel(sample)
        await client.extend("t", numbers(0, 6))
        await until(lambda: table._gate.feeds)
        status = json.loads(json.dumps(server.status()))
        await table.sample(4)
    summary, (actor,) = status["tables"]["t"], status["clients"]
    assert summary["waiting"] == "writers wait for samplers"
    assert summary["waiting_writers"] == ["actor"]
    assert (summary["size"], summary["memory_bytes"]) == (4, 32)
    assert summary["inserts_per_second"] > 0 == summary["samples_per_second"]
    assert (actor["rows_inserted"], actor["rows_waiting"]) == (4, 2)
    assert actor["waiting_for"] == ["room in 't'"]
    assert status["memory_bytes"] > 1 << 20
