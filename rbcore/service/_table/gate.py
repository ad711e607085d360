"""Decides whose turn it is to write to a table, or to draw from it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from aionet._internal import Signal, on_thread
from rbcore._rows.schema import Rows
from rbcore.service._table.changes import Add, Change, Contents, EndStreams, Requeue
from rbcore.service._table.draws import Draw
from rbcore.service._table.ids import Tag, renumbering
from rbcore.service._table.limiters import Counts, Limiter


class Feed:
    """One writer's checked chunks, in order, that wait for the limiter.

    `on_insert(first_id, count, finished)` hears of each run of rows that goes in, and whether it
    finished a chunk. It runs inside the gate's bookkeeping, so it must not call the table.
    """

    def __init__(self, owner: int, name: str, on_insert: Callable[[int, int, bool], None]) -> None:
        self.owner = owner
        self.name = name
        self.waiting = 0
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

    def insert(self, contents: Contents, room: int) -> None:
        """Add up to `room` rows of the oldest chunk."""
        rows, start = self._chunks[0], self._start
        stop = min(start + room, len(rows))
        first_id = contents.apply(Add(rows, self.owner, start, stop))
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
    """Lets rows in and batches out as the limiter says, and holds both back during a pause."""

    def __init__(self, contents: Contents, limiter: Limiter) -> None:
        self.contents = contents
        self.limiter = limiter
        self.feeds: deque[Feed] = deque()
        self.waiters: list[Waiter] = []
        self.tag: Tag | None = None  # how clients' ids differ from the buffer's, if they do
        self._has_new_ids = False
        # While a thread has the buffer, a call that takes its lock would block the loop.
        self.paused = False
        self._size_at_pause = 0
        self._resumed = Signal()
        self._after_pause: list[Change] = []

    @property
    def size(self) -> int:
        return self._size_at_pause if self.paused else len(self.contents.buffer)

    def describe(self) -> str:
        text = self.limiter._describe(self.counts())
        if self.paused:
            text += "; it is paused for a snapshot"
        elif (drawable := self.contents.core.drawable) < self.size:
            text += f"; only {drawable} of its rows can be drawn"
        return text

    def apply(self, change: Change) -> int:
        """Make a change that no limiter holds back. The table must not be paused."""
        result = self.contents.apply(change)
        self.settle()
        return result

    def settle(self) -> None:
        """After any change: let in the rows that now fit, and wake the sampler that is next."""
        while self.feeds and not self.paused:
            starved = self.is_starved()
            room = self.room(starved)
            if room <= 0 and starved and self.limiter._would_requeue(self.contents.core):
                self.contents.apply(Requeue())
                room = self.room(starved)
            if room <= 0:
                break
            feed = self.feeds.popleft()
            feed.insert(self.contents, room)
            if feed.waiting:
                self.feeds.append(feed)  # writers take turns
        if self.waiters and (waiter := self._next()):
            waiter.turn.notify()

    def counts(self) -> Counts:
        return Counts(self.size, self.contents.inserted, self.contents.sampled)

    async def begin_serving(self) -> None:
        """Make sure that no id from an earlier server names a row that it did not name then."""
        await self.until_resumed()
        if self.size and not self._has_new_ids:
            self.tag, self._has_new_ids = Tag(self.contents), True
        elif not self._has_new_ids:
            self.renumber()

    def renumber(self) -> None:
        """Give all rows, held or to come, ids that no server has handed out."""
        self.contents.apply(renumbering(self.contents))
        self.tag, self._has_new_ids = None, True

    # Pausing

    async def until_resumed(self) -> None:
        while self.paused:
            await self._resumed.wait()

    async def lend(self, work: Callable[[], None]) -> None:
        """Pause the table while `work` has the buffer on a thread. Cancelling waits for it."""
        await self.until_resumed()
        self._size_at_pause = self.size
        self.paused = True
        try:
            await on_thread(work)
        finally:
            self.paused = False
            while self._after_pause:
                self.contents.apply(self._after_pause.pop(0))
            self._resumed.notify()
            self.settle()

    # Writing

    def room(self, starved: bool = False) -> int:
        """How many rows may go in now."""
        return self.limiter._room(self.counts(), starved, self.contents.core)

    def offer(self, feed: Feed, rows: Rows) -> None:
        """Queue at least one row behind the feed's others, and insert what fits."""
        if not feed.waiting:
            self.feeds.append(feed)
        feed.append(rows)
        self.settle()

    def withdraw(self, feed: Feed) -> None:
        if feed in self.feeds:
            self.feeds.remove(feed)
        feed.close()

    def end_streams(self, feed: Feed) -> None:
        """Drop the waiting rows of a writer that has gone, and end its streams."""
        self.withdraw(feed)
        if self.paused:
            self._after_pause.append(EndStreams(feed.owner))
        else:
            self.apply(EndStreams(feed.owner))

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
