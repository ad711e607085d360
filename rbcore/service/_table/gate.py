"""Decides whose turn it is to write to a table, or to draw from it."""

import asyncio
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from aionet._internal import Signal, get_logger, on_thread
from rbcore._rows.schema import Rows
from rbcore.service._table.changes import LOCAL, NO_CALL, Add, Change, CloseUp, Ids, Release, Settle
from rbcore.service._table.contents import Contents
from rbcore.service._table.draws import Draw
from rbcore.service._table.ids import Tag, renumbering
from rbcore.service._table.limiters import Counts, Limiter, Queue

_log = get_logger(__name__)

# A snapshot's thread makes room without a word, so whoever waits for that looks this often.
_RETRY_SECONDS = 0.002

OnInsert = Callable[[int, int, bool], None]


class Feed:
    """One writer's checked chunks, in order, that wait for the limiter.

    `on_insert(first_id, count, finished)` hears of each run of rows that goes in, and whether it
    finished a chunk. It runs inside the gate's bookkeeping, so it must not call the table.
    If the journal fails, it hears of one last run with no rows.
    """

    def __init__(self, author: int, owner: int, name: str, on_insert: OnInsert) -> None:
        self.author, self.owner, self.name = author, owner, name
        self.waiting = 0
        self.error: Exception | None = None
        self._on_insert = on_insert
        self._chunks: deque[Rows] = deque()
        self._start = 0

    def append(self, rows: Rows) -> None:
        self._chunks.append(rows)
        self.waiting += len(rows)

    def close(self) -> None:
        """Let go of the waiting rows, which `waiting` still counts, and of the writer."""
        self._chunks.clear()
        self._on_insert = lambda first_id, count, finished: None

    def give_up(self) -> None:
        self._on_insert(0, 0, False)
        self.close()

    def rows_that_fit(self, contents: Contents, room: int) -> int:
        rows, start = self._chunks[0], self._start
        return contents.core.rows_that_fit(rows, start, min(start + room, len(rows)))

    def insert(self, contents: Contents, room: int) -> None:
        """Add up to `room` rows of the oldest chunk."""
        rows, start = self._chunks[0], self._start
        stop = min(start + room, len(rows))
        first_id = contents.apply(Add(rows, self.owner, start, stop), self.author)
        self.waiting -= stop - start
        self._start = stop % len(rows)
        if not self._start:
            self._chunks.popleft()
        self._on_insert(first_id, stop - start, not self._start)


@dataclass(eq=False, slots=True)
class Waiter:
    """A draw that waits for its turn, and who asked for it."""

    draw: Draw
    name: str
    turn: Signal = field(default_factory=Signal)


class Gate:
    """Lets rows in and batches out as the limiter says, and as fast as the disk can follow.

    Attributes:
        tag: how clients' ids differ from the buffer's, if they do.
        paused: a thread has the buffer, so a call that takes its lock would block the loop.
        stalled: rows that the limiter allows are waiting for the journal or a snapshot.
        changed: notified when leases or a pause may have ended.
        version_of: gives the newest version of the weights of a name, once a server has any.
    """

    def __init__(self, contents: Contents, limiter: Limiter) -> None:
        self.contents = contents
        self.limiter = limiter
        self.queue = limiter if isinstance(limiter, Queue) else None
        self.consumes = contents.buffer.max_uses is not None
        self.feeds: deque[Feed] = deque()
        self.waiters: list[Waiter] = []
        self.tag: Tag | None = None
        self.paused = self.stalled = False
        self.changed = Signal()
        self.version_of: Callable[[str], int] = lambda name: 0
        self.tickets = itertools.count()  # which spread the writers of several shards
        self._has_new_ids = False
        self._lack: Exception | None = None
        contents.core.keeps_rows = self.queue is not None
        self._held_at_pause = 0
        self._after_pause: list[tuple[Change, int]] = []
        self._without_gaps: Counts | None = None
        self._retry: asyncio.TimerHandle | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._expiry_loop: asyncio.AbstractEventLoop | None = None

    @property
    def size(self) -> int:
        """The rows that are held, less those that have been drawn and are on their way."""
        return self._held - self.contents.leases.drawn_rows

    @property
    def _held(self) -> int:
        return self._held_at_pause if self.paused else len(self.contents.buffer)

    @property
    def has_failed(self) -> bool:
        return self.contents.journal is not None and self.contents.journal.failure is not None

    def describe(self) -> str:
        text = self.limiter._describe(self.counts())
        if self.paused:
            text += "; it is paused while it is restored or indexed"
        elif (drawable := self.contents.core.drawable) < self.size:
            text += f"; only {drawable} of its rows can be drawn"
        if self.queue is not None and not self.paused:
            if self.queue._room(self.counts(), False, self.contents.core) <= 0:
                text += "; a full queue waits for rows to leave"
            elif self.size:
                text += "; a queue gives only whole batches"
        if taken := self.contents.leases.taken().total():
            text += f"; {taken} are taken"
        if self._without_gaps is not None and self._without_gaps == self.counts():
            text += "; the rest of its room holds steps that these rows' returns need"
        if self.queue is not None and self.contents.core.capacity_bytes is not None:
            text += f"; it holds at most capacity_bytes={self.contents.core.capacity_bytes:,}"
        if self.stalled and self._lack is not None:
            return f"{text}; writers wait for space: {self._lack}"
        return f"{text}; writers wait for the disk" if self.stalled else text

    def apply(self, change: Change, author: int = LOCAL, call: int = NO_CALL) -> int:
        """Make a change that no limiter holds back. The table must not be paused."""
        result = self.contents.apply(change, author, call)
        self.settle()
        if self.queue is not None:
            self.watch_leases()
            self.changed.notify()
        return result

    def apply_soon(self, change: Change, author: int) -> None:
        """Make a change now, or else first thing after the pause."""
        if self.paused:
            self._after_pause.append((change, author))
        else:
            self.apply(change, author)

    def settle(self) -> None:
        """After any change: let in the rows that now fit, and wake the sampler that is next."""
        self.stalled = False
        self._let_in()
        if self.stalled and self._retry is None:
            self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._try_again)
        if self.waiters and (waiter := self._next()):
            waiter.turn.notify()

    def _let_in(self) -> None:
        while self.feeds and not self.paused:
            if self.has_failed:
                self.feeds.popleft().give_up()
                continue
            room = self.limiter._room(self.counts(), self.is_starved(), self.contents.core)
            if room <= 0:
                if self._close_gaps():
                    continue
                break
            if (room := min(room, self._disk_room())) <= 0:
                self.stalled = True
                break
            feed = self.feeds[0]
            if self.queue is not None and not (room := self._byte_room(feed, room)):
                break
            try:
                feed.insert(self.contents, room)
            except (OSError, MemoryError) as error:
                self._hold_back(feed, error)
                break
            self.feeds.popleft()
            self._lack = None
            if feed.waiting:
                self.feeds.append(feed)  # writers take turns

    def counts(self) -> Counts:
        contents = self.contents
        held = self._held_at_pause if self.paused else len(contents.buffer)
        return Counts(held, contents.inserted, contents.sampled)

    def knows(self, author: int) -> bool:
        """Whether it has anything of this client's to end when that goes."""
        return self.paused or author in self.contents.accounts

    # What a `RolloutQueue` does otherwise

    def facts(self) -> dict[str, Any]:
        """More for a queue's description, as `status` is for the table's status."""
        return {}

    def status(self) -> dict[str, Any]:
        return {}

    def new_feed(
        self,
        author: int,
        owner: int,
        name: str,
        on_insert: OnInsert,
        on_reject: Callable[[Exception], None] | None = None,
    ) -> Feed:
        """`on_reject` hears of a bad row before `on_insert` does. Without it, `offer` raises."""
        return Feed(author, owner, name, on_insert)

    def as_take(self, count: Any, max_tokens: Any, missing: Any) -> Draw:
        if max_tokens is not None or missing is not None:
            raise _needs_rollouts("max_tokens" if missing is None else "missing")
        return Draw.of(count, False)

    def as_release(self, ids: Ids, missing: Any) -> Change:
        if missing is not None:
            raise _needs_rollouts("missing")
        return Release(ids)

    def check_draw(self, draw: Draw) -> None:
        """Refuse one that could never be met."""
        draw.check(self.contents.buffer)
        self.limiter._check_draw(draw.rows, draw.least)

    def check_update(self, fields: Collection[str]) -> None:
        """Refuse fields that cannot be updated."""

    async def reserve(self, count: Any, author: int, call: int) -> None:
        raise _needs_rollouts("reserve")

    # Ids

    def begin_serving(self) -> None:
        """Make sure that no id from an earlier server names a row that it did not name then."""
        for lease in self.contents.all_leases():
            lease.since = time.monotonic()  # no holder could act while it was being restored
        self.watch_leases()
        if self._held and not self._has_new_ids:
            self.keep_ids(Tag.of(self.contents))
        elif not self._has_new_ids:
            self.renumber()

    def renumber(self) -> None:
        """Give all rows, held or to come, ids that no server has handed out."""
        self.contents.apply(renumbering(self.contents))
        self.keep_ids(None)

    def keep_ids(self, tag: Tag | None) -> None:
        self.tag, self._has_new_ids = tag, True

    # Pausing

    async def until_resumed(self) -> None:
        while self.paused:
            await self.changed.wait()

    async def a_while(self) -> None:
        """Return when whatever holds a caller back may have passed."""
        await (self.changed.wait() if self.paused else asyncio.sleep(_RETRY_SECONDS))

    def pause(self) -> None:
        self._held_at_pause, self.paused = self._held, True

    def resume(self) -> None:
        self.paused = False
        while self._after_pause:
            self.contents.apply(*self._after_pause.pop(0))
        self.changed.notify()
        self.settle()

    async def lend(self, work: Callable[[], None]) -> None:
        """Pause the table while `work` has the buffer on a thread. Cancelling waits for it."""
        await self.until_resumed()
        self.pause()
        try:
            await asyncio.sleep(0)  # a client's call has no task of its own until it first waits
            await on_thread(work)
        finally:
            self.resume()

    # Leases

    def watch_leases(self) -> None:
        """See that taken rows go back when their time is up."""
        if self.queue is None or self.queue.lease is None:
            return
        loop = asyncio.get_running_loop()
        oldest = min((e.since for e in self.contents.all_leases() if not e.drawn), default=None)
        if oldest is None and self._expiry is not None:
            self._expiry.cancel()
            self._expiry = None
        elif oldest is not None and (self._expiry is None or self._expiry_loop is not loop):
            self._expiry_loop = loop
            left = min(oldest + self.queue.lease - time.monotonic(), 1e9)
            expire = functools.partial(self._expire, self.queue.lease)
            self._expiry = loop.call_later(max(left, _RETRY_SECONDS), expire)

    def _expire(self, seconds: float) -> None:
        now = time.monotonic()
        for lease in [] if self.paused else list(self.contents.all_leases()):
            if not lease.drawn and lease.since + seconds <= now:
                self.apply(Settle(lease.call, delivered=False), lease.holder)
        self._expiry = None
        self.watch_leases()

    # Writing

    def has_room(self) -> bool:
        """Whether a row may go in now, with no other waiting."""
        room = self.limiter._room(self.counts(), False, self.contents.core)
        if self.queue is not None and self.contents.core.capacity_bytes is not None:
            return False  # That depends on the row.
        return room > 0 and not self.feeds and self._disk_room() > 0 and not self.has_failed

    def offer(self, feed: Feed, rows: Rows) -> None:
        """Queue at least one row behind the feed's others, and insert what fits."""
        was_waiting = feed.waiting
        feed.append(rows)
        if not was_waiting:
            self.feeds.append(feed)
        self.settle()

    def withdraw(self, feed: Feed) -> None:
        if feed in self.feeds:
            self.feeds.remove(feed)
        feed.close()

    def _byte_room(self, feed: Feed, room: int) -> int:
        """How many of those rows a queue's `capacity_bytes` has room for."""
        if self.contents.core.capacity_bytes is None:
            return room
        # A draw that needs more rows than fit would otherwise wait for ever.
        is_stuck = not self._held or (self.is_starved() and not self.contents.leases)
        return feed.rows_that_fit(self.contents, room) or int(is_stuck)

    def _hold_back(self, feed: Feed, error: Exception) -> None:
        """The buffer has no space. A client's rows wait for some, as it has no call to fail."""
        if feed.author == LOCAL:
            feed.error = error
            self.feeds.popleft().give_up()
        elif self._lack is None:
            _log.error("rows wait, because the table cannot store them", cause=str(error))
        self._lack, self.stalled = error, True

    def _disk_room(self) -> int:
        core, journal = self.contents.core, self.contents.journal
        rows = core.spare_rows()
        if journal is None:
            return rows
        return min(rows, -(-int(journal.spare_bytes) // (core.batch_row_bytes + 1)))

    def _close_gaps(self) -> bool:
        counts, core = self.counts(), self.contents.core
        room = self.limiter._room_in_gaps(counts, self.contents.buffer)
        if room <= 0 or counts == self._without_gaps:
            return False
        if not (length := core.gap_end(min(room, self.feeds[0].waiting))):
            self._without_gaps = counts  # looking again would read the whole ring again
        elif core.can_spare(length, True):
            self.contents.apply(CloseUp(length))
            return True
        else:
            self.stalled = True
        return False

    def _try_again(self) -> None:
        self._retry = None
        self.settle()

    # Drawing

    def is_starved(self) -> bool:
        """Whether samplers wait, and none can be served."""
        return bool(self.waiters) and self._next() is None

    def is_next(self, draw: Draw) -> bool:
        """Whether a draw that has just come may be served at once."""
        if self.paused:
            return False
        counts = self.counts()
        for waiter in self.waiters:
            if not self.limiter._allows(counts, waiter.draw.rows) or self._is_possible(waiter):
                return False
        possible = draw.is_possible(self.contents.core)  # raises for a field that cannot group
        return possible and self.limiter._allows(counts, draw.rows)

    async def until_next(self, draw: Draw, name: str) -> None:
        """Return when `draw` is next. Call `apply` or `settle` before awaiting anything else."""
        waiter = Waiter(draw, name)
        self.waiters.append(waiter)
        try:
            self.settle()
            while self._next() is not waiter:
                await waiter.turn.wait()
                if self._next() is not waiter:
                    self.settle()  # the turn has passed to a draw that nobody has woken
        except BaseException:
            self.waiters.remove(waiter)
            self.settle()
            raise
        self.waiters.remove(waiter)

    def _next(self) -> Waiter | None:
        # The limiter serves in order, or small batches would starve large ones. A draw that
        # lacks rows is passed over, because the others' draws are what lets writers add them.
        if self.paused:
            return None
        if self.consumes and self.has_failed:
            return self.waiters[0]  # to raise that
        counts = self.counts()
        for waiter in self.waiters:
            if not self.limiter._allows(counts, waiter.draw.rows):
                return None
            if self._is_possible(waiter):
                return waiter
        return None

    def _is_possible(self, waiter: Waiter) -> bool:
        try:
            return waiter.draw.is_possible(self.contents.core)
        except (ValueError, TypeError, MemoryError):
            return True  # drawing then raises it in the sampler, and not in some writer


def _needs_rollouts(what: str) -> ValueError:
    return ValueError(f"{what} is for a RolloutQueue, and this table is none. Make it one.")
