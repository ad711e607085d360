"""To its clients, the restart of a server with a journal is only a cut connection."""

import asyncio
import contextlib
import copy
import errno
import os
import random
import shutil
import threading

import numpy as np
import pytest

import aionet
import rbcore
from rbcore.service import Queue, ReplayClient, ReplayServer, SamplesPerInsert, Table
from rbcore.service._journal.segments import SegmentWriter, segments_in
from tests.rbcore.service.rig import (
    LOOPBACK,
    Site,
    all_rows,
    cancel,
    numbers,
    queue_of,
    raw_client,
    table_of,
)
from tests.waiting import PATIENCE, until

each_restart = pytest.mark.parametrize("how", ["crash", "stop"])


def queue():
    return {"t": queue_of()}


def plain():
    return {"t": table_of()}


@pytest.fixture
def disk(monkeypatch):
    """While it is clear, the journal's thread waits before its next write."""
    works, append = threading.Event(), SegmentWriter.append

    def wait_and_append(writer, entries):
        assert works.wait(PATIENCE)
        append(writer, entries)

    works.set()
    monkeypatch.setattr(SegmentWriter, "append", wait_and_append)
    yield works
    works.set()


async def lose_answers(site):
    """From now on, the server works for its clients, but nothing reaches them."""
    for session in site.server._sessions:
        session.channel._pump._can_write = False


async def on_disk(site):
    for _ in range(5):
        await asyncio.sleep(0.002)
    await site.table.flush()


@contextlib.asynccontextmanager
async def restarting(site, seed, times):
    """Crash or stop the server at random moments while the block runs, and at least that often."""

    async def restart():
        rng = random.Random(seed)
        while site.restarts < times or not done.is_set():
            await asyncio.sleep(rng.uniform(0.02, 0.08))
            if rng.random() < 0.3:
                await site.server.snapshot()
                await asyncio.sleep(rng.uniform(0, 0.01))
            await site.restart(rng.choice(["crash", "crash", "crash", "stop"]))
            site.restarts += 1

    site.restarts, done = 0, asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(restart())
        yield
        done.set()


def test_a_journal_needs_a_folder():
    with pytest.raises(ValueError, match=r"journal=True needs a folder.*snapshot_dir="):
        ReplayServer(LOOPBACK, plain(), journal=True)


@each_restart
@pytest.mark.parametrize("is_prefilled", [False, True])
async def test_rows_ids_counts_and_leases_outlive_a_restart(tmp_path, how, is_prefilled):
    tables = [queue(), queue(), queue()]
    if is_prefilled:
        tables[0]["t"].buffer.extend(numbers(0, 2))
    async with (
        Site(tmp_path, lambda: tables.pop(0)) as site,
        ReplayClient(site.address, name="learner") as client,
    ):
        await client.extend("t", numbers(2 * is_prefilled, 8))
        taken = await client.take("t", 4)
        await client.ack("t", taken.ids[:1])
        await client.update("t", taken.ids[1:2], {"n": [10]})
        await site.table.take(2)  # whose holder dies with the server
        await site.restart(how)
        await site.restart(how)
        assert (await client.get("t", taken.ids[1:]))["n"].tolist() == [10, 2, 3]
        status = (await client.status())["tables"]["t"]
        assert (status["rows_taken"], status["rows_acked"]) == ({"learner": 3}, 1)
        await client.release("t", taken.ids[2:])
        again = await client.take("t", 6)
        assert again["n"].tolist() == [2, 3, 4, 5, 6, 7]
        assert again.ids.tolist() == (taken.ids[2] + np.arange(6)).tolist()
    assert sorted(os.listdir(site.folder)) == [".lock", "server.snapshot"]


async def test_nothing_is_confirmed_before_it_is_on_disk_but_priorities(tmp_path, disk):
    def make():
        return {"t": queue_of(), "p": table_of(sampler=rbcore.Prioritized())}

    async with Site(tmp_path, make) as site, contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(ReplayClient(site.address)) for _ in range(9)]
        ids, others = [await table.extend(numbers(0, 9)) for table in site.tables.values()]
        await site.table.flush()
        for client in clients:
            await client.sample("p", 1)
            await client.get("t", [])
        await clients[0].add("p", {"n": 9})
        await clients[0].flush()
        await clients[1].take("t", 1)
        await clients[2].take("t", 1)
        disk.clear()
        await site.table.add({"n": 9})
        await clients[0].add("p", {"n": 10})
        calls = [
            clients[0].flush(),
            clients[1].take("t", 1),
            clients[2].sample("t", 1),
            clients[3].ack("t", ids[:1]),
            clients[4].delete("t", ids[8:]),
            clients[5].update("p", others[:1], {"n": [5]}),
            site.table.take(1),
            site.table.sample(1),
            site.table.delete(ids[7:8]),
            site.table.flush(),
            site.server.publish("policy", 1),
        ]
        tasks = list(map(asyncio.ensure_future, calls))
        await until(lambda: site.table.rows_sampled == 6 and len(site.tables["p"]) == 11)
        await clients[6].update_priorities("p", others[0] + np.arange(11), np.arange(11) == 0)
        assert (await clients[6].sample("p", 3)).ids.tolist() == [others[0]] * 3
        # A row that a crash could take back is not shown either.
        await clients[7].update_priorities("p", others[0] + np.arange(11), np.arange(11) == 10)
        tasks.append(asyncio.create_task(clients[7].sample("p", 2)))
        await asyncio.wait(tasks, timeout=0.05)
        assert [index for index, task in enumerate(tasks) if task.done()] == []
        disk.set()
        await asyncio.gather(*tasks)
        assert (await clients[0].status())["journal"]["sync_seconds"] > 0


async def test_changes_whose_answers_are_lost_apply_once(tmp_path):
    async with (
        Site(tmp_path, plain) as site,
        ReplayClient(site.address) as client,
        ReplayClient(site.address) as other,
    ):
        await client.add("t", {"n": 0})
        await client.flush()
        await lose_answers(site)
        clearing = asyncio.create_task(client.clear("t"))
        await until(lambda: not len(site.table))
        await client.extend("t", numbers(1, 4))
        await until(lambda: len(site.table) == 3)
        await site.table.add({"n": 4})
        await on_disk(site)
        await site.restart()
        await asyncio.gather(clearing, client.flush())
        assert (await other.size("t"), all_rows(site.table)["n"].tolist()) == (4, [1, 2, 3, 4])


async def test_changes_that_never_reached_the_disk_are_sent_again_in_order(tmp_path, disk):
    async with Site(tmp_path, plain) as site, ReplayClient(site.address) as client:
        await client.add("t", {"n": 0})
        await client.flush()
        disk.clear()
        await client.add("t", {"n": 1})
        clearing = asyncio.create_task(client.clear("t"))
        await until(lambda: not len(site.table))
        await client.add("t", {"n": 2})
        await until(lambda: len(site.table))
        await site.cut()
        asyncio.get_running_loop().call_later(0.01, disk.set)
        await site.restart()
        await asyncio.gather(clearing, client.flush())
        assert (all_rows(site.table)["n"].tolist(), site.table.rows_inserted) == ([2], 3)


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("call", ["take", "queue", "max_uses", "windows"])
async def test_rows_that_were_drawn_for_a_lost_answer_still_arrive(tmp_path, call, saves):
    def make():
        used_up = table_of(sampler=rbcore.Fifo(), max_uses=1)
        return queue() if call in ("take", "queue") else {"t": used_up}

    def draw():
        if call == "windows":
            return client.sample_windows("t", 1, length=2, by="g")
        return (client.take if call == "take" else client.sample)("t", 2)

    async with Site(tmp_path, make) as site, ReplayClient(site.address) as client:
        await site.table.extend(numbers(0, 6) | {"g": [0] * 6})
        batches = [await draw()]
        await client.size("t")
        await lose_answers(site)
        waiting = asyncio.create_task(draw())
        await until(lambda: site.table.rows_sampled == 4)
        await (site.server.snapshot() if saves else on_disk(site))
        await site.restart()
        batches += [await waiting, await draw()]
        assert [each["n"].ravel().tolist() for each in batches] == [[0, 1], [2, 3], [4, 5]]
        await client.size("t")
        assert site.table.rows_sampled == 6
        assert not any(each.batches for each in site.table._contents.accounts.values())


@pytest.mark.parametrize("seed", range(3))
async def test_every_row_passes_a_small_queue_once_through_many_restarts(tmp_path, seed):
    got, written, stop = [], [0, 0], asyncio.Event()

    async def write(index):
        async with ReplayClient(site.address, max_pending_rows=40) as client:
            while not stop.is_set():
                rows = numbers(written[index], written[index] + 7)
                await client.extend("t", rows | {"writer": [index] * 7})
                written[index] += 7

    async def read(name):
        async with ReplayClient(site.address) as client:
            while not (writing.done() and len(got) == sum(written)):
                with contextlib.suppress(TimeoutError):
                    size = 1 if stop.is_set() else 3
                    batch = await getattr(client, name)("t", size, timeout=0.05)
                    if name == "take":
                        await client.ack("t", batch.ids)
                    got.extend(zip(batch["writer"].tolist(), batch["n"].tolist(), strict=True))

    async with Site(tmp_path, lambda: {"t": queue_of(16)}) as site, restarting(site, seed, 12):
        writing = asyncio.gather(write(0), write(1))
        reading = asyncio.gather(read("take"), read("sample"))
        await until(lambda: (site.restarts >= 12 and len(got) > 200) or reading.done())
        stop.set()
        await asyncio.gather(writing, reading)
    assert sorted(got) == [(index, n) for index in (0, 1) for n in range(written[index])]


@pytest.mark.parametrize("seed", range(2))
async def test_episodes_that_a_crash_cuts_end_with_the_returns_and_stacks_of_unbroken_ones(
    tmp_path, seed
):
    def buffer():
        options = {"n_step": 3, "gamma": 0.5, "frame_stack": 3}
        return rbcore.TransitionBuffer(2000, sampler=rbcore.Prioritized(), **options)

    async def act(index):
        rng, n = random.Random(seed + index), 10_000 * index
        async with ReplayClient(site.address) as client:
            while site.restarts < 8 and n % 10_000 < 900:
                stream, n = rng.randrange(2), n + 1
                row = {"obs": frames[index][stream], "action": n, "reward": rng.random()}
                frames[index][stream] = row["next_obs"] = np.full(4, n, np.int32)
                row |= {"terminated": rng.random() < 0.05, "truncated": rng.random() < 0.02}
                priority = rng.uniform(0.1, 2)
                unbroken.buffer.add(row, stream=2 * index + stream, priority=priority)
                await client.add("t", row, stream=stream, priority=priority)
                await asyncio.sleep(0.002)

    def by_action(table):
        batch = table.buffer.sample(len(table), replace=False, beta=1)
        order = np.argsort(batch["action"])
        return {"weights": batch.weights[order]} | {key: batch[key][order] for key in batch}

    unbroken, frames = Table(buffer()), [[np.zeros(4, np.int32)] * 2 for _ in range(2)]
    async with Site(tmp_path, lambda: {"t": Table(buffer())}) as site:
        async with restarting(site, seed, 8):
            await asyncio.gather(act(0), act(1))
        assert len(unbroken) > 50
        np.testing.assert_equal(by_action(site.table), by_action(unbroken))


@pytest.mark.parametrize("name", ["Uniform", "Prioritized", "Fifo", "Lifo", "MaxHeap", "MinHeap"])
@pytest.mark.parametrize("max_uses", [None, 2])
async def test_a_replayed_table_equals_the_one_that_crashed(tmp_path, name, max_uses):
    def make():
        limiter = SamplesPerInsert(1, tolerance=1000)
        return {"t": table_of(20, limiter, sampler=getattr(rbcore, name)(), max_uses=max_uses)}

    def state(table):
        buffer = copy.deepcopy(table.buffer)
        buffer.reseed(0)
        counts = len(table), table.rows_inserted, table.rows_sampled, buffer.stale_updates
        draws = []
        with contextlib.suppress(rbcore.NotEnoughData):
            for _ in range(30):
                batch = buffer.sample_windows(1, length=2, by="g", pad=True)
                draws += [batch.ids, batch["n"], batch["deep"]["x"], batch.weights]
        return counts, draws

    rng = np.random.default_rng(0)
    async with Site(tmp_path, make) as site, ReplayClient(site.address) as client:
        for turn in range(40):
            rows = {
                "n": [turn] * 3,
                "g": rng.integers(2, size=3),
                "deep": {"x": rng.random((3, 2))},
            }
            await client.extend("t", rows, priorities=rng.random(3))
            ids = await site.table.extend(rows) - rng.integers(25, size=3)
            await client.sample("t", 2)
            await client.update_priorities("t", ids, rng.random(3))
            await client.update("t", ids[:1], {"deep": {"x": [[turn, 0]]}})
            await (site.table.clear() if turn == 10 else client.delete("t", ids[2:]))
            if turn == 20:
                await site.server.snapshot()
        await site.table.flush()
        crashed = state(site.table)
        await site.restart()
        np.testing.assert_equal(state(site.table), crashed)
        assert len(crashed[1]) > 20


async def test_a_group_goes_on_across_a_crash(tmp_path):
    async with Site(tmp_path, plain) as site, ReplayClient(site.address) as client:
        await client.extend("t", {"n": [0, 1], "g": [7, 7]})
        await client.flush()
        await site.restart()
        await client.add("t", {"n": 2, "g": 7})
        (group,) = await client.sample_groups("t", 1, by="g")
        assert group["n"].tolist() == [0, 1, 2]


async def test_an_id_that_never_reached_the_disk_names_no_other_row(tmp_path, disk):
    async with Site(tmp_path, plain) as site:
        kept = await site.table.add({"n": 0})
        await site.table.flush()
        disk.clear()
        lost = await site.table.add({"n": 1})
        asyncio.get_running_loop().call_later(0.01, disk.set)
        await site.restart()
        assert await site.table.add({"n": 2}) > lost
        assert (await site.table.get([kept]))["n"].tolist() == [0]
        with pytest.raises(KeyError):
            await site.table.get([lost])


async def test_a_local_draw_is_spent_once_it_returns_and_not_if_it_is_cancelled(tmp_path, disk):
    def make():
        return queue() | {"used": table_of(sampler=rbcore.Fifo(), max_uses=1)}

    async with Site(tmp_path, make) as site:
        for table in site.tables.values():
            await table.extend(numbers(0, 4))
            disk.clear()
            drawing = asyncio.create_task(table.sample(2))
            await until(lambda table=table: table.rows_sampled)
            drawing.cancel()
            await asyncio.sleep(0)
            again = asyncio.create_task(table.sample(2))
            assert not (await asyncio.wait([again], timeout=0.05))[0]
            disk.set()
            await cancel(drawing)
            assert (await again)["n"].tolist() == [0, 1]
        await site.restart()
        assert [all_rows(table)["n"].tolist() for table in site.tables.values()] == [[2, 3]] * 2


@pytest.mark.parametrize("end", ["timeout", "takeover"])
async def test_the_rows_of_a_client_that_does_not_come_back_go_back(tmp_path, monkeypatch, end):
    monkeypatch.setattr("rbcore.service._server.server._TAKEOVER_SECONDS", 0.1)
    lost, seconds = [], 0.2 if end == "timeout" else 1e6
    async with Site(tmp_path, queue, peer_timeout=seconds, on_peer_lost=lost.append) as site:
        await site.table.extend(numbers(0, 2))
        with contextlib.suppress(KeyError):
            async with ReplayClient(site.address, name="a") as client:
                await client.take("t", 2)
                await site.crash()
                raise KeyError
        lost.clear()
        await site.start()
        assert site.server.status()["tables"]["t"]["rows_taken"] == {"a": 2}
        async with ReplayClient(site.address, name="a" if end == "takeover" else "b") as client:
            assert (await client.take("t", 2))["n"].tolist() == [0, 1]
        assert [each.peer for each in lost] == ["a"]


async def test_versions_go_on_and_latest_waits_for_the_next_publishing(tmp_path):
    async with Site(tmp_path, plain) as site, ReplayClient(site.address) as client:
        assert [await site.server.publish("policy", n) for n in "ab"] == [1, 2]
        await site.restart()
        assert (await client.status())["weights"] == {"policy": 2}
        with pytest.raises(TimeoutError):
            await client.latest("policy", timeout=0)
        assert await site.server.publish("policy", "c") == 3
        assert await client.latest("policy", newer_than=2) == (3, "c")


async def test_snapshots_cut_a_long_journal_short(tmp_path, monkeypatch):
    monkeypatch.setattr("rbcore.service._server.folder._LEAST_JOURNAL_BYTES", 100_000)
    async with Site(tmp_path, lambda: {"t": table_of(10)}) as site:
        sizes = []
        for n in range(300):
            await site.table.add({"n": n, "x": np.zeros(4000, np.uint8)})
            await site.table.flush()
            sizes.append(site.server.status()["journal"]["bytes"])
        assert 100_000 < max(sizes) < 250_000
        await until(lambda: not site.server.status()["snapshots"]["saving"])
        on_disk = sum(path.stat().st_size for path in segments_in(site.folder).values())
        assert on_disk == site.server.status()["journal"]["bytes"]
        await site.restart()
        assert all_rows(site.table)["n"].tolist() == list(range(290, 300))


async def test_small_records_go_into_zeros_that_were_written_ahead_and_outlive_kills(tmp_path):
    async with Site(tmp_path, lambda: {"t": table_of(1000)}) as site:
        for first in (0, 200):
            sizes = set()
            for n in range(first, first + 200):
                await site.table.add({"n": n})
                await site.table.flush()
                sizes.add(max(segments_in(site.folder).items())[1].stat().st_size)
            assert len(sizes) < 100
            await site.restart()
        assert all_rows(site.table)["n"].tolist() == list(range(400))


async def test_a_table_that_is_added_later_is_journalled_too(tmp_path):
    tables = [plain(), *[plain() | {"new": table_of()} for _ in range(2)]]
    tables[1]["new"].buffer.add({"n": 1})
    async with Site(tmp_path, lambda: tables.pop(0)) as site:
        for name in ("t", "new"):
            await site.tables[name].add({"n": 2})
            await site.table.flush()
            await site.restart()
        assert [all_rows(each)["n"].tolist() for each in site.tables.values()] == [[2], [1, 2]]


async def test_a_removed_folder_is_made_again_before_anything_more_is_confirmed(tmp_path):
    async with Site(tmp_path, plain) as site, ReplayClient(site.address) as client:
        await client.add("t", {"n": 0})
        await client.flush()
        shutil.rmtree(site.folder)
        await client.add("t", {"n": 1})
        await client.flush()
        await site.restart()
        assert all_rows(site.table)["n"].tolist() == [0, 1]
        await client.size("t")


@pytest.mark.parametrize("failing", ["pwrite", "fdatasync"])
async def test_a_full_disk_confirms_nothing_more_and_loses_nothing(tmp_path, monkeypatch, failing):
    def fail(*args):
        if failing == "pwrite":
            pwrite(args[0], args[1][:9], args[2])
        patch.undo()  # as after a failed sync on Linux, the next attempt would succeed
        raise OSError(errno.ENOSPC, "No space left on device")

    pwrite = os.pwrite
    async with Site(tmp_path, queue) as site, ReplayClient(site.address) as client:
        await client.extend("t", numbers(0, 4))
        taken = await client.take("t", 1)
        waiting = asyncio.create_task(site.table.take(50))
        with monkeypatch.context() as patch:
            patch.setattr(os, failing, fail)
            await client.extend("t", numbers(4, 6))
            with pytest.raises(aionet.Error, match=r"journal.*No space left.*restart"):
                await client.flush()
        for call in [
            waiting,
            client.add("t", {"n": 99}),
            client.ack("t", taken.ids),
            client.clear("t"),
            client.take("t", 1),
            client.sample("t", 1),
            site.table.add({"n": 99}),
            site.table.sample(1),
            site.table.delete(taken.ids),
            site.table.flush(),
            site.server.snapshot(),
        ]:
            with pytest.raises(aionet.Error, match="No space left"):
                await call
        assert "No space left" in (await client.status())["journal"]["error"]
        with pytest.raises(OSError, match="No space left"):
            await site.stop()
        await site.cut()
        await until(lambda: client._session.connection.refusal is None)
        flushing = asyncio.create_task(client.flush())
        await site.start()
        assert all_rows(site.table)["n"].tolist() == [0, 1, 2, 3]
        await flushing
        await client.ack("t", taken.ids)
        assert all_rows(site.table)["n"].tolist() == [1, 2, 3, 4, 5]


async def test_a_change_behind_the_tables_back_fails_the_journal(tmp_path):
    async with Site(tmp_path, plain) as site:
        await site.table.add({"n": 0})
        await site.table.flush()
        site.table.buffer.add({"n": 1})
        with pytest.raises(aionet.Error, match="'t' was changed directly"):
            await site.table.clear()
        await site.restart()
        assert all_rows(site.table)["n"].tolist() == [0]


async def test_a_client_without_an_identity_is_confirmed_from_disk_and_spends_its_draws(
    tmp_path, disk
):
    async with Site(tmp_path, queue) as site:
        await site.table.extend(numbers(0, 3))
        async with raw_client(site.server) as channel:
            disk.clear()
            await channel.send(("call", 0, "sample", ("t", 2, True, True, 1 << 20)))
            answer = asyncio.create_task(channel.recv())
            await until(lambda: len(site.table) == 1)
            assert not (await asyncio.wait([answer], timeout=0.05))[0]
            disk.set()
            assert (await answer)[2][0]["n"].tolist() == [0, 1]
            await site.restart()
        assert all_rows(site.table)["n"].tolist() == [2]


async def test_a_server_that_cannot_listen_can_try_again_with_the_rows_that_it_was_given(tmp_path):
    table = Table(rbcore.ReplayBuffer(9, sampler=rbcore.Fifo(), max_uses=1), limiter=Queue())
    table.buffer.extend(numbers(0, 3))
    options = {"snapshot_dir": tmp_path, "journal": True}
    async with ReplayServer(LOOPBACK, {}) as first:
        with pytest.raises(OSError, match="cannot listen"):
            await ReplayServer(first.address, {"t": table}, **options).__aenter__()
    async with ReplayServer(LOOPBACK, {"t": table}, **options):
        assert len(table) == 3


async def test_a_client_that_never_settles_its_draws_cannot_pile_up_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("rbcore.service._client.fetcher.Fetcher._settle", lambda *_: None)
    monkeypatch.setattr("rbcore.service._server.table_port._MOST_UNSETTLED", 3)
    async with (
        Site(tmp_path, lambda: {"t": table_of(max_uses=9)}) as site,
        ReplayClient(site.address) as client,
    ):
        await site.table.add({"n": 0})
        for _ in range(3):
            await client.sample("t", 1)
        with pytest.raises(ValueError, match="3 of this client's draws are not settled"):
            await client.sample("t", 1)
