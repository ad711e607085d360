"""A power cut at every write and sync of a short run leaves all that was confirmed."""

import asyncio
import contextlib
import os
import random
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

import rbcore
from rbcore import _snapshot
from rbcore.service import ReplayClient, ReplayServer
from tests.rbcore.service.rig import LOOPBACK, all_rows, numbers, queue_of
from tests.waiting import PATIENCE

PAGE = 32  # so that records this small can have holes
SYNCS = [
    "the new folder's parent",
    "a snapshot",
    "the folder, after a snapshot",
    "a new segment",
    "the folder, after a new segment",
    "a record",
    "a replayed segment",
]


@dataclass
class Moment:
    """For each file, what it holds and what has been synced; and what the client knows."""

    files: dict[str, tuple[bytes, bytes]]
    present: set[int]
    absent: set[int]


class Disk:
    """Follows the real calls on one folder, and leaves out one kind of sync if told to."""

    def __init__(self, folder, skipped):
        self.folder, self.skipped = folder, skipped
        self.moments, self.seen = [], set()
        self.present, self.absent = set(), set()
        self._lock, self._thread = threading.Lock(), threading.local()
        self._is_named = False
        self._open = {}  # by inode, a descriptor that also keeps the number from being reused
        self._synced, self._names = {}, {}

    def watch(self, patch):
        for name in ("pwrite", "replace", "unlink", "fsync", "fdatasync"):
            patch.setattr(os, name, self._watched(name, getattr(os, name)))

    def close(self):
        self._note()
        for descriptor in self._open.values():
            os.close(descriptor)

    def _watched(self, name, call):
        def watched(first, *args, **options):
            with self._lock:
                self._note()
                if name.endswith("sync"):
                    return self._sync(first)
                if name == "replace":
                    self._thread.renamed = "a snapshot" if "snap" in first.name else "a new segment"
                return call(first, *args, **options)

        return watched

    def _sync(self, descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if path == self.folder.parent:
            kind = SYNCS[0]
        elif path == self.folder:
            kind = f"the folder, after {self._thread.renamed}"
        elif path.suffix == ".partial":
            kind = "a snapshot" if "snap" in path.name else "a new segment"
        else:
            is_journal = threading.current_thread().name.startswith("aionet-journal")
            kind = "a record" if is_journal else "a replayed segment"
        self.seen.add(kind)
        if kind in self.skipped:
            return
        if path == self.folder.parent:
            self._is_named = True
        elif path == self.folder:
            self._names = self._listing()
        else:
            self._synced[os.fstat(descriptor).st_ino] = path.read_bytes()

    def _listing(self):
        names = {path.name: path.stat().st_ino for path in self.folder.glob("[sj]*")}
        for name, inode in names.items():
            if inode not in self._open:
                self._open[inode] = os.open(self.folder / name, os.O_RDONLY)
        return names

    def _note(self):
        # The worst case: a removal has reached the disk at once, and a rename has not.
        now, files = self._listing(), {}
        for name, inode in self._names.items() if self._is_named else ():
            if name in now:
                files[name] = os.pread(self._open[inode], 1 << 20, 0), self._synced.get(inode, b"")
        self.moments.append(Moment(files, set(self.present), set(self.absent)))


def tables():
    return {"t": queue_of(12)}


async def short_run(disk, patch):
    """Rows come and go, before, during and after a snapshot, a kill and a clean exit."""
    count = 0

    async def work(client):
        nonlocal count
        await client.extend("t", numbers(count, count + 3))
        await client.flush()
        disk.present |= set(range(count, count + 3))
        count += 3
        batch = await client.take("t", 2)
        disk.present -= set(batch["n"].tolist())
        await client.ack("t", batch.ids)
        disk.absent |= set(batch["n"].tolist())

    def wait_and_write(frozen, file):
        has_begun.set()
        assert may_end.wait(PATIENCE)
        write(frozen, file)

    def be_killed(_):
        raise RuntimeError("killed")

    has_begun, may_end, write = threading.Event(), threading.Event(), _snapshot.Frozen.write
    options = {"snapshot_dir": disk.folder, "journal": True}
    first = tables()
    first["t"].buffer.add({"n": -1})
    with pytest.raises(OSError, match="killed"), patch.context() as inner:  # noqa: PT012
        async with ReplayServer(LOOPBACK, first, **options) as server:
            disk.present.add(-1)
            async with ReplayClient(server.address) as client:
                await work(client)
                inner.setattr(_snapshot.Frozen, "write", wait_and_write)
                saving = asyncio.create_task(server.snapshot())
                await asyncio.to_thread(has_begun.wait, PATIENCE)
                await work(client)
                may_end.set()
                await saving
                await work(client)
            # The kill comes between a write and its sync, so the page cache has more than the disk.
            await first["t"].flush()
            inner.setattr(os, "fdatasync", be_killed)
            await first["t"].add({"n": -2})
            await first["t"].flush()
    async with (
        ReplayServer(LOOPBACK, tables(), **options) as server,
        ReplayClient(server.address) as client,
    ):
        await work(client)
        await work(client)


def with_some_pages(held, synced, rng):
    """What was synced, and a random choice of the pages and the length that were not."""
    size = rng.randint(min(len(synced), len(held)), len(held))
    old = synced.ljust(len(held), b"\0")
    pages = [rng.choice([held, old])[at : at + PAGE] for at in range(0, len(held), PAGE)]
    return b"".join(pages)[:size]


async def first_fault(tmp_path, monkeypatch, skipped):
    disk, rng, tried = Disk(tmp_path.resolve() / "run", skipped), random.Random(0), set()
    with contextlib.closing(disk), monkeypatch.context() as patch:
        disk.watch(patch)
        await short_run(disk, patch)
    assert disk.seen == set(SYNCS)
    assert len(disk.moments) > 60
    monkeypatch.setattr(os, "fsync", lambda _: None)  # the restarts need no disk, and are many
    monkeypatch.setattr(os, "fdatasync", lambda _: None)
    for number, moment in enumerate(disk.moments):
        for attempt in range(4):
            files = {
                name: with_some_pages(held, synced, rng) if attempt else synced
                for name, (held, synced) in moment.files.items()
            }
            case = (*files.items(), frozenset(moment.present), frozenset(moment.absent))
            if case in tried:
                continue
            tried.add(case)
            folder, again = tmp_path / f"cut-{number}-{attempt}", tables()
            folder.mkdir()
            for name, data in files.items():
                (folder / name).write_bytes(data)
            try:
                async with ReplayServer(LOOPBACK, again, snapshot_dir=folder, journal=True):
                    rows = all_rows(again["t"])["n"].tolist()
            except rbcore.SnapshotError as error:
                return f"at moment {number}: {error}"
            held = set(rows)
            if moment.present - held or moment.absent & held or len(rows) > len(held):
                return f"at moment {number}: {rows} for {moment.present}"
    return None


@pytest.mark.parametrize("has_zeros_ahead", [False, True])
async def test_a_restart_after_a_power_cut_holds_all_that_was_confirmed(
    tmp_path, monkeypatch, has_zeros_ahead
):
    if has_zeros_ahead:  # which a journal this short would not get
        monkeypatch.setattr("rbcore.service._journal.segments._AHEAD_SHARE", 2)
        monkeypatch.setattr("rbcore.service._journal.segments._LEAST_RECORDS_AHEAD", 0)
    assert await first_fault(tmp_path, monkeypatch, set()) is None


@pytest.mark.parametrize("skipped", SYNCS)
@pytest.mark.long
async def test_no_sync_can_be_left_out(tmp_path, monkeypatch, skipped):
    assert await first_fault(tmp_path, monkeypatch, {skipped}) is not None
