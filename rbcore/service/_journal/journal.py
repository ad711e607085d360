"""Gathers entries on the loop, and has a thread put all that have gathered on disk in one sync."""

import asyncio
import contextlib
import copy
import itertools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import aionet
from aionet._internal import Signal, get_logger, on_thread, to_the_end
from rbcore.service._journal.segments import SegmentWriter

_log = get_logger(__name__)

_BACKLOG_BYTES = 32 << 20  # writers wait beyond this, and all other callers beyond twice as much
_ENTRY_OVERHEAD = 64
# Entries that nobody waits for are written once they are this old, or this many.
_LINGER_SECONDS = 0.05
_LINGER_BYTES = 4 << 20


class JournalFailed(aionet.Error, OSError):
    """The journal could not be written, so the server takes no more changes."""


class Journal:
    """Entries count from 1. Until `open`, they only gather.

    Attributes:
        appended, synced: how many entries there have been, and how many of them are on disk.
        ceiling: the size of all the files at which writers have to wait.
        changed: notified when a file has grown, begun or vanished, and on failure.
    """

    def __init__(self, folder: Path, lineage: int, segment: int, sizes: dict[int, int]) -> None:
        self.lineage, self.segment = lineage, segment
        self.appended = self.synced = 0
        self.ceiling = math.inf
        self.sync_seconds: float | None = None
        self.failure: JournalFailed | None = None
        self.changed = Signal()
        self._progress = Signal()  # notified after each write too
        self._folder = folder
        self._sizes = dict(sizes)  # of each file, by its number
        self._entries: list[bytes | None] = []  # None begins the next segment
        self._backlog = self._written = 0
        self._first = self._removed = 0  # the first segment that is needed, and the last to vanish
        self._waiters: deque[tuple[int, Callable[[], object]]] = deque()
        self._is_due = self._is_idle = False
        self._timer: asyncio.TimerHandle | None = None
        self._writer: SegmentWriter | None = None
        self._thread: threading.Thread | None = None
        # One batch of entries at a time, with its share of the backlog. None ends the thread.
        self._batches: queue.SimpleQueue[tuple[list[bytes | None], int] | None]
        self._batches = queue.SimpleQueue()

    @property
    def size(self) -> int:
        return sum(self._sizes.values())

    @property
    def files(self) -> int:
        return len(self._sizes)

    @property
    def is_removed(self) -> bool:
        """Somebody has deleted the file, so nothing is confirmed until the next `trim`."""
        return self._removed > 0 and self._removed >= self._first

    @property
    def spare_bytes(self) -> float:
        """How much writers may add now."""
        return min(_BACKLOG_BYTES, self.ceiling - self.size) - self._backlog

    @property
    def is_full(self) -> bool:
        return self._backlog >= 2 * _BACKLOG_BYTES

    def status(self) -> dict[str, object]:
        error = None if self.failure is None else str(self.failure)
        return {"bytes": self.size, "sync_seconds": self.sync_seconds, "error": error}

    async def open(self) -> None:
        """Begin a segment, or raise `OSError`. Whatever happens, `close` must follow."""
        await on_thread(lambda: self._begin(self.segment))
        assert self._writer is not None
        self._sizes[self.segment] = self._writer.size
        loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._run, args=[loop], name="aionet-journal", daemon=True)
        thread.start()
        self._thread, self._is_idle = thread, True
        if self._is_due:
            self._write_soon()

    async def close(self) -> None:
        """Write what is left, and stop. Cancelling waits for that."""
        try:
            if self._thread is not None:
                await to_the_end(self._end_thread(self._thread))
        finally:
            if self._timer is not None:
                self._timer.cancel()
            if self._writer is not None:
                self._writer.close()
                self._writer = None
            if self.synced < self.appended:
                self.fail("the server closed first")

    def check(self) -> None:
        if self.failure is not None:
            raise copy.copy(self.failure)

    def append(self, entry: bytes) -> None:
        self.appended += 1
        if self.failure is not None:
            return
        self._entries.append(entry)
        self._backlog += len(entry) + _ENTRY_OVERHEAD
        if self._backlog >= _LINGER_BYTES:
            self._write_soon()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._on_timer)

    def after_sync(self, callback: Callable[[], object]) -> None:
        """Call back, in the order asked, once all entries so far are on disk or never will be."""
        if self.failure is not None or (self.synced == self.appended and not self._waiters):
            callback()
        else:
            self._waiters.append((self.appended, callback))
            self._write_soon()

    async def sync(self) -> None:
        """Return once all entries so far are on disk. Cancelling it changes nothing."""
        target = self.appended
        if self.synced < target:
            self._write_soon()
        while self.synced < target and self.failure is None:
            await self._progress.wait()
        if self.synced < target:
            self.check()

    def cut(self) -> int:
        """Put all later entries into a new segment, and return its number."""
        if self.failure is None:
            self._entries.append(None)
        self.appended += 1
        self.segment += 1
        self._write_soon()
        return self.segment

    def skip(self) -> None:
        """Before `open`: drop the entries that have gathered, since a snapshot will hold them."""
        self._written, self._entries, self._backlog = self.appended, [], 0

    async def until_begun(self, segment: int) -> None:
        """Return once the segment that `cut` named is on disk, and so all before it."""
        while segment not in self._sizes:
            self.check()
            await self.changed.wait()

    def trim(self, first: int) -> None:
        """Take note that a snapshot on disk holds all that comes before this segment."""
        self._sizes = {number: size for number, size in self._sizes.items() if number >= first}
        self._first = first
        self._confirm()
        self.changed.notify()

    def fail(self, cause: object) -> None:
        """Confirm nothing more. A sync is never tried again, since Linux may have dropped pages."""
        if self.failure is None:
            self.failure = JournalFailed(
                f"the journal in {str(self._folder)!r} cannot be written: {cause}. The server "
                "takes no more changes. Mend that, and restart it: all that it confirmed is kept."
            )
            _log.error("journal failed", path=str(self._folder), reason=str(cause))
            self._entries, self._backlog = [], 0
            while self._waiters:
                self._waiters.popleft()[1]()
            self._progress.notify()
            self.changed.notify()

    def _write_soon(self) -> None:
        """Give the thread all that has gathered: now, or else once it has ended its last write."""
        self._is_due = bool(self._entries)
        if self._is_due and self._is_idle:
            self._batches.put((self._entries, self._backlog))
            self._entries, self._is_due, self._is_idle = [], False, False

    def _on_timer(self) -> None:
        self._timer = None
        self._write_soon()

    def _on_written(self, count: int, backlog: int, sizes: dict[int, int], removed: int) -> None:
        self._is_idle = True
        if self.failure is None:
            if removed or not sizes.items() <= self._sizes.items():
                self._sizes |= {key: size for key, size in sizes.items() if key >= self._first}
                self.changed.notify()
            self._backlog -= backlog
            self._written += count
            self._removed = max(self._removed, removed)
            if self._is_due:
                self._write_soon()
        self._confirm()

    def _on_error(self, cause: str) -> None:
        self._is_idle = True
        self.fail(cause)
        self._progress.notify()

    async def _end_thread(self, thread: threading.Thread) -> None:
        while self._entries or not self._is_idle:
            self._write_soon()
            await self._progress.wait()
        self._thread, self._is_idle = None, False
        self._batches.put(None)
        thread.join()  # it has nothing left to do

    def _confirm(self) -> None:
        if not self.is_removed and self.failure is None:
            self.synced = self._written
            while self._waiters and self._waiters[0][0] <= self.synced:
                self._waiters.popleft()[1]()
        self._progress.notify()

    # On the thread

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while (batch := self._batches.get()) is not None:
            entries, backlog = batch
            try:
                written = len(entries), backlog, *self._write(entries)
            except Exception as error:
                cause = getattr(error, "strerror", None) or repr(error)
                loop.call_soon_threadsafe(self._on_error, cause)
            else:
                loop.call_soon_threadsafe(self._on_written, *written)
            del batch, entries  # or their memory would be held until the next

    def _write(self, entries: list[bytes | None]) -> tuple[dict[int, int], int]:
        """Return the sizes of the segments that it wrote, and the last that has been removed."""
        sizes, removed = {}, 0
        for is_cut, group in itertools.groupby(entries, lambda entry: entry is None):
            assert self._writer is not None
            if is_cut:
                for _ in group:
                    removed = self._writer.number if self._writer.is_removed else removed
                    self._begin(self._writer.number + 1)
            else:
                started = time.perf_counter()
                self._writer.append([entry for entry in group if entry is not None])
                self.sync_seconds = time.perf_counter() - started
            sizes[self._writer.number] = self._writer.size
            removed = self._writer.number if self._writer.is_removed else removed
        return sizes, removed

    def _begin(self, number: int) -> None:
        last = self._writer
        previous_length = self._sizes.get(number - 1, 0) if last is None else last.length
        self._writer = SegmentWriter(self._folder, self.lineage, number, previous_length)
        if last is not None:
            with contextlib.suppress(OSError):
                last.close()
