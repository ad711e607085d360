"""A server's folder: one snapshot of all its tables, and perhaps a journal of what came after."""

import asyncio
import contextlib
import math
import os
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from aionet._internal import get_logger, locked, on_thread, replacing, sync_folder, to_the_end
from rbcore.service._journal.journal import Journal
from rbcore.service._journal.segments import (
    LOCK,
    remove_segments,
    segment_path,
    segments_in,
    sync_segment,
)
from rbcore.service._server.members import Members
from rbcore.service._server.pacing import freeing_slowly, paced
from rbcore.service._server.recovery import Recovery
from rbcore.service._server.snapshot_file import (
    Clientele,
    JournalPlace,
    ServerHeader,
    write_snapshot,
)
from rbcore.service._table.changes import LOCAL, Clear, Leave, Settle
from rbcore.service._table.gate import Gate
from rbcore.service._table.ids import AFTER_A_CRASH
from rbcore.service._table.saving import Dealings, freeze_table, until_freezable
from rbcore.service._weights.store import WeightStore

_log = get_logger(__name__)

# A snapshot cuts the journal short once that is twice as large as the tables, and this large.
_LEAST_JOURNAL_BYTES = 64 << 20
_MOST_SEGMENTS = 16  # each restart after a crash adds one
_RETRY_SECONDS = 5.0


class ServerFolder:
    """`journal` is set from `open` until `close`, if the server has one."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        interval: float | None,
        journalled: bool,
        gates: Mapping[str, Gate],
        members: Members,
        weights: WeightStore,
    ) -> None:
        self._folder = Path(folder).absolute()
        self.path = self._folder / "server.snapshot"
        self.journal: Journal | None = None
        self._interval = interval
        self._gates, self._members, self._weights = gates, members, weights
        self._recovery = Recovery(self.path, gates, members, journalled)
        self._claim = contextlib.ExitStack()
        self._lock: int | None = None
        self._saving = asyncio.Lock()
        self._saved_at: float | None = None
        self._error: str | None = None
        self._has_begun_folder = False

    async def open(self) -> None:
        """Claim the folder and restore what it holds. If it raises or is cancelled, `abandon`."""
        recovery, gates = self._recovery, self._gates.values()
        await on_thread(self._claim_folder)
        await until_freezable(*gates)
        for gate in gates:
            gate.pause()
        try:
            await on_thread(recovery.run)
            await on_thread(self._tidy_segments)
            self._weights.restore(recovery.versions)
            self._saved_at = recovery.saved_at
            if recovery.journalled:
                self._begin_journal()
        finally:
            for gate in gates:
                gate.resume()
        for name, gate in recovery.filled.items():
            _log.info("table restored", table=name, rows=gate.size, path=str(self.path))
        if recovery.saved_at is None:
            _log.info("no snapshot to restore", path=str(self.path))
        for gate in gates:
            gate.begin_serving()
        if self.journal is not None:
            await to_the_end(self._open_journal(self.journal))

    async def abandon(self) -> None:
        """Undo `open`, for a server that could not start."""
        try:
            if (journal := self.journal) is not None:
                self._attach(None)
                await journal.close()
            if self._has_begun_folder:  # or the same tables could not be served from it again
                await on_thread(self._empty_folder)
        finally:
            self._claim.close()
        for gate in self._recovery.filled.values():
            gate.apply(Clear())
            gate.contents.forget()

    async def close(self) -> None:
        """Take the last snapshot, which leaves no journal, and let go of the folder."""

        def end_journal() -> JournalPlace:
            assert journal is not None
            self._attach(None)
            return JournalPlace(journal.lineage, journal.segment + 1, closed=True)

        journal = self.journal
        try:
            async with self._saving:
                if journal is not None:
                    journal.check()  # or the snapshot would keep changes that have raised
                await self._save(None if journal is None else end_journal)
        finally:
            if journal is not None:
                self._attach(None)
                await journal.close()
            self._claim.close()

    async def save_on_time(self) -> None:
        """Save at each interval, until cancelled."""
        while self._interval is not None:
            await asyncio.sleep(self._interval)
            with contextlib.suppress(Exception):  # logged, and shown in the status
                await self.save()

    async def save_on_size(self, journal: Journal) -> None:
        """Save whenever the journal has grown too long or has been deleted, until it fails."""
        while journal.failure is None:
            is_long = journal.size > self._journal_limit() or journal.files > _MOST_SEGMENTS
            if self._saving.locked() or not (is_long or journal.is_removed):
                await journal.changed.wait()
                continue
            try:
                await self.save()
            except Exception as error:
                if journal.is_removed:
                    journal.fail(f"it was deleted, and no snapshot could take its place ({error})")
                await asyncio.sleep(_RETRY_SECONDS)

    async def save(self) -> None:
        """Take a snapshot, or log and raise `OSError`. Cancelling waits for one that has begun."""
        async with self._saving:
            if (journal := self.journal) is None:
                await to_the_end(self._save(None))
                return
            journal.check()
            journal.ceiling = journal.size + self._journal_limit()
            try:
                await to_the_end(
                    self._save(lambda: JournalPlace(journal.lineage, journal.cut(), closed=False))
                )
            finally:
                journal.ceiling = math.inf
                journal.changed.notify()

    def status(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "interval_seconds": self._interval,
            "age_seconds": None if self._saved_at is None else time.time() - self._saved_at,
            "saving": self._saving.locked(),
            "error": self._error,
        }

    # Starting

    def _claim_folder(self) -> None:
        """Make the folder and lock it, unless that has been done and nobody has removed it."""
        if self._lock is not None and os.fstat(self._lock).st_nlink:
            return
        missing = [each for each in (self._folder, *self._folder.parents) if not each.exists()]
        self._folder.mkdir(parents=True, exist_ok=True)
        for each in missing:
            sync_folder(each.parent)
        self._claim.close()
        self._lock = None
        try:
            self._lock = self._claim.enter_context(locked(self._folder / LOCK))
        except BlockingIOError:
            raise OSError(
                f"another server keeps its snapshots in {str(self._folder)!r}. "
                "Stop it, or give this one a folder of its own."
            ) from None

    def _tidy_segments(self) -> None:
        applied = self._recovery.lengths
        remove_segments(self._folder, min(applied, default=math.inf))
        if applied:  # after kill -9, its end may be only in the page cache
            sync_segment(segment_path(self._folder, max(applied)))

    def _begin_journal(self) -> None:
        place, applied = self._recovery.place, self._recovery.lengths
        lineage = secrets.randbits(52) if place is None else place.lineage
        segment = max(applied) + 1 if applied else 1 if place is None else place.segment
        self._attach(Journal(self._folder, lineage, segment, applied))
        # The server's own callers have died with it, and so have the sessions of older clients.
        for gate in self._recovery.filled.values():
            contents = gate.contents
            for lease in [each for each in contents.leases if each.holder == LOCAL and each.drawn]:
                contents.apply(Settle(lease.call, delivered=True))
            for author in sorted(contents.accounts.keys() - self._members.joined.keys()):
                contents.apply(Leave(for_good=False), author)
            if applied:
                contents.apply(AFTER_A_CRASH)

    async def _open_journal(self, journal: Journal) -> None:
        def skip_gathered() -> JournalPlace:
            journal.skip()
            return JournalPlace(journal.lineage, journal.segment, closed=True)

        recovery = self._recovery
        if recovery.place is None or recovery.filled.keys() != self._gates.keys():
            self._has_begun_folder = recovery.saved_at is None
            await self._save(skip_gathered)
        await journal.open()
        await journal.sync()

    def _attach(self, journal: Journal | None) -> None:
        self.journal = self._members.journal = self._weights.journal = journal
        for name, gate in self._gates.items():
            gate.contents.record_in(journal, name)

    def _empty_folder(self) -> None:
        remove_segments(self._folder, math.inf)
        self.path.unlink(missing_ok=True)

    # Saving

    def _journal_limit(self) -> int:
        held = sum(gate.size * gate.contents.core.stored_row_bytes for gate in self._gates.values())
        return max(_LEAST_JOURNAL_BYTES, 2 * held)

    async def _save(self, cut: Callable[[], JournalPlace] | None) -> None:
        started = time.time()
        try:
            await self._write(cut)
        except Exception as error:
            self._error = str(error) or repr(error)
            _log.error("snapshot failed", path=str(self.path), reason=self._error)
            raise
        self._saved_at, self._error = started, None
        _log.info("snapshot saved", path=str(self.path), seconds=round(time.time() - started, 3))

    async def _write(self, cut: Callable[[], JournalPlace] | None) -> None:
        """`cut` parts the journal's entries at the moment that the snapshot holds."""

        def write() -> None:
            is_shared = place is not None and not place.closed
            old = [self.path, *segments_in(self._folder).values()] if is_shared else []
            with freeing_slowly(old):
                with replacing(self.path.resolve()) as file:
                    write_snapshot(paced(file) if is_shared else file, header, tables, clientele)
                if place is not None:
                    remove_segments(self._folder, place.segment)

        gates, journal = self._gates, self.journal
        await on_thread(self._claim_folder)
        await until_freezable(*gates.values())
        with contextlib.ExitStack() as stack:
            # Nothing is awaited until all is frozen.
            tables = [stack.enter_context(closing(freeze_table(gate))) for gate in gates.values()]
            place = clientele = None
            if cut is not None:
                dealings = {name: Dealings.of(gate) for name, gate in gates.items()}
                place, clientele = cut(), Clientele(self._members.lasting(), dealings)
            header = ServerHeader(list(gates), self._weights.highest(), place)
            if journal is not None and place is not None and not place.closed:
                await journal.until_begun(place.segment)
            await on_thread(write)
        if journal is not None and place is not None:
            journal.trim(place.segment)
