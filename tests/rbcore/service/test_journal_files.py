"""The journal's files: a stored example of version 1, torn ends and damage."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import rbcore
from rbcore.service import ReplayClient, ReplayServer, Table
from rbcore.service._journal.segments import segments_in
from tests.rbcore.service.rig import LOOPBACK, Site, all_rows, numbers, queue_of, step, table_of

FIXTURE = Path(__file__).parents[2] / "fixtures/journal-v1"
HEADER_BYTES = 64


def example_tables():
    steps = rbcore.TransitionBuffer(8, n_step=2, gamma=0.5, sampler=rbcore.MaxHeap())
    used = table_of(4, sampler=rbcore.Fifo(), max_uses=1)
    return {"t": queue_of(4), "steps": Table(steps), "used": used}


async def write_example(folder):
    """What wrote the fixture: a snapshot with a lease, and two segments with every change."""
    async with Site(folder, example_tables) as site:
        try:
            async with ReplayClient(site.address, name="learner") as client:
                await client.extend("t", numbers(0, 4))
                taken = await client.take("t", 3)
                await site.server.snapshot()
                await client.ack("t", taken.ids[1:2])
                await client.release("t", taken.ids[2:])
                await client.add("t", {"n": 4})
                await client.update("t", taken.ids[:1], {"n": [10]})
                await client.sample("t", 1)
                await site.server.publish("policy", 0)
                await client.add("steps", step(0, reward=1), priority=1)
                await client.size("steps")
                await site.restart()
                await client.add("steps", step(1, reward=2), priority=2)
                batch = await client.sample("steps", 2)
                await client.update_priorities("steps", batch.ids, [3, 4])
                async with ReplayClient(site.address) as other:
                    await other.extend("used", numbers(0, 2))
                    await other.clear("used")
                    await other.extend("used", numbers(2, 5))
                    await other.delete("used", (await other.sample("used", 1)).ids + 1)
                await client.delete("t", [])
                await site.crash()
                raise KeyError
        except KeyError:
            return site.folder


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "saved")


async def restored(folder, **options):
    tables = example_tables()
    options = {"snapshot_dir": folder, "journal": True} | options
    async with ReplayServer(LOOPBACK, tables, **options) as server:
        return tables, server.status()


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


async def assert_refused(folder, text, **options):
    before = files_in(folder)
    with pytest.raises(rbcore.SnapshotError, match=text):
        await restored(folder, **options)
    assert files_in(folder) == before


@pytest.mark.parametrize("source", ["fresh", "fixture"])
async def test_version_1_gives_back_every_kind_of_change(tmp_path, folder, source):
    if source == "fresh":
        shutil.rmtree(folder)
        await write_example(tmp_path)
    tables, status = await restored(folder)
    assert all_rows(tables["t"])["n"].tolist() == [10, 3, 4]
    assert status["tables"]["t"]["rows_taken"] == {"learner": 1}
    assert (status["tables"]["t"]["rows_acked"], status["weights"]) == (1, {"policy": 1})
    steps = tables["steps"].buffer.sample(2)
    assert (steps["reward"].tolist(), steps["next_obs"].tolist()) == ([2, 2], [[2], [2]])
    assert (steps["obs"].tolist(), tables["steps"].rows_sampled) == ([[0], [1]], 2)
    assert all_rows(tables["used"])["n"].tolist() == [4]


@pytest.mark.parametrize("tail", [b"\0" * 5000, b"\x09", struct.pack("<QI", 6, 0) + b"abcdef" * 9])
async def test_whatever_follows_the_last_sync_is_dropped(folder, tail):
    *_, last = segments_in(folder).values()
    last.write_bytes(last.read_bytes() + tail)
    async with Site(folder.parent, example_tables) as site:
        await site.table.add({"n": 5})
        await site.table.flush()
        await site.restart()  # the torn end now lies in the middle of the journal
        assert all_rows(site.table)["n"].tolist() == [10, 3, 4, 5]


@pytest.mark.parametrize("index", [0, 1])
async def test_a_changed_byte_or_a_cut_anywhere_is_refused_by_name(folder, index):
    path = list(segments_in(folder).values())[index]
    whole = path.read_bytes()
    for at in [*range(0, 40, 3), *range(HEADER_BYTES, len(whole), 37), len(whole) - 1]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            await assert_refused(folder, path.name)


async def test_a_journal_from_a_newer_release_is_refused(folder):
    *_, last = segments_in(folder).values()
    last.write_bytes(last.read_bytes()[:8] + struct.pack("<I", 2) + b"\xff" * 100)
    await assert_refused(folder, rf"{last.name}.*version 2.*newer release.*Upgrade")


@pytest.mark.parametrize("missing", ["first segment", "all segments", "snapshot"])
async def test_a_missing_file_is_refused(folder, missing):
    segments = list(segments_in(folder).values())
    gone = {"first segment": segments[:1], "all segments": segments}
    for path in gone.get(missing, [folder / "server.snapshot"]):
        path.unlink()
    await assert_refused(folder, rf"{segments[0].name}.* is missing")


@pytest.mark.parametrize("crashes", [1, 2])
async def test_the_loss_of_the_newest_segment_is_refused(tmp_path, crashes):
    async with Site(tmp_path, example_tables) as site:
        for _ in range(crashes - 1):
            await site.restart()
        await site.crash()
    *_, newest = segments_in(site.folder).values()
    newest.unlink()
    await assert_refused(site.folder, rf"{newest.name}.* is missing")


async def test_a_journal_of_another_snapshot_is_refused(tmp_path, folder):
    shutil.copy(await write_example(tmp_path / "other") / "server.snapshot", folder)
    await assert_refused(folder, "another snapshot")


async def test_damage_to_the_list_of_clients_is_refused(folder):
    path = folder / "server.snapshot"
    whole = path.read_bytes()
    for damaged in (whole[:-1], whole + b"\0", whole[:-3] + b"abc"):
        path.write_bytes(damaged)
        await assert_refused(folder, "server.snapshot.*damaged")


async def test_a_server_without_a_journal_refuses_its_changes_until_a_clean_exit(folder):
    await assert_refused(folder, r"journal-.*holds changes.*journal=True", journal=False)
    await restored(folder)
    for journal in (False, True):
        tables, status = await restored(folder, journal=journal)
        assert status["tables"]["t"]["rows_taken"] == {}
        assert np.array_equal((await tables["t"].take(3))["n"], [10, 3, 4])
        assert (status["journal"] is None) == (not journal)
