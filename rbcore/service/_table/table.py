"""A buffer behind a limiter: decides whose turn it is to write or to draw."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aionet._session.pacer import Pacer
from aionet._tasks import Signal, time_limit
from rbcore import Batch, _snapshot
from rbcore._buffer import Buffer
from rbcore._rows.chunks import ChunkBuilder
from rbcore._rows.schema import Rows
from rbcore.service._checks import check_timeout
from rbcore.service._table.draws import Draw, plan_groups, plan_rows, plan_windows
from rbcore.service._table.feed import LOCAL_NAME, LOCAL_OWNER, Feed
from rbcore.service._table.ids import Tag, renumber
from rbcore.service._table.limiters import Counts, Limiter, MinSize
from rbcore.service._threads import on_thread

_T = TypeVar("_T")


class Table:
    """A buffer whose writers and samplers wait for each other, as `limiter` says.

    It fills the buffer that it is given. Go through the table from then on: the limiter does not
    count what is done to the buffer directly. A table belongs to one event loop.

    Writing and sampling wait for the limiter. Every call also waits while the table is being
    saved, and raises `TimeoutError` after `timeout` seconds. Otherwise all raise what the buffer's
    calls of the same name raise.
    """

    def __init__(self, buffer: Buffer, *, limiter: Limiter | None = None) -> None:
        if not isinstance(buffer, Buffer):
            raise TypeError(
                f"a table needs a ReplayBuffer or a TransitionBuffer, not {type(buffer).__name__}."
            )
        limiter = MinSize(1) if limiter is None else limiter
        if not isinstance(limiter, Limiter):
            raise TypeError(
                "limiter must be a MinSize, a SamplesPerInsert or a Queue, "
                f"not {type(limiter).__name__}."
            )
        limiter._check(buffer)
        self._buffer = buffer
        self._limiter = limiter
        self._inserted = 0
        self._sampled = 0
        self._feeds: deque[Feed] = deque()
        self._draws: list[Draw[Any]] = []
        self._pacer = Pacer()
        self._served = False
        self._tag: Tag | None = None
        # While a thread has the buffer, a call that takes its lock would block the loop.
        self._paused = False
        self._size_at_pause = 0
        self._resumed = Signal()
        self._owners_to_close: list[int] = []

    @property
    def buffer(self) -> Buffer:
        return self._buffer

    @property
    def limiter(self) -> Limiter:
        return self._limiter

    @property
    def rows_inserted(self) -> int:
        """How many rows have gone in through this table, from all writers."""
        return self._inserted

    @property
    def rows_sampled(self) -> int:
        """How many rows have been drawn through this table, prefetched ones included."""
        return self._sampled

    def __len__(self) -> int:
        return self._size_at_pause if self._paused else len(self._buffer)

    async def add(
        self,
        row: Mapping[str, Any],
        *,
        priority: float | None = None,
        stream: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Add one row once the limiter allows it, and return its id.

        Cancelling it takes the row back, unless it has just gone in.

        Raises:
            TimeoutError: the limiter held the row back for `timeout` seconds. It was not added.
        """
        await self._pace()
        if self._paused and self._buffer.schema is None:
            await self._ready(timeout)
        if self._paused or self._feeds or self._room(False) <= 0:
            builder = ChunkBuilder(self._buffer._layout())
            builder.add(row, priority, stream)
            return int((await self._write(self._buffer._read_chunk(builder.take()), timeout))[0])
        streams = {} if stream is None else {"stream": stream}
        buffer: Any = self._buffer  # only a TransitionBuffer takes a stream
        row_id: int = buffer.add(row, priority=priority, **streams)
        self._inserted += 1
        self._settle()
        return row_id

    async def extend(
        self,
        columns: Mapping[str, Any],
        *,
        priorities: ArrayLike | None = None,
        stream: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> NDArray[np.int64]:
        """Check all the rows, add them as fast as the limiter allows, and return their ids.

        Cancelling it leaves in the table the rows that have gone in, and takes back the rest.

        Raises:
            TimeoutError: rows still waited after `timeout` seconds. It says how many went in.
        """
        await self._pace()
        if self._paused and self._buffer.schema is None:
            await self._ready(timeout)
        return await self._write(self._buffer._prepare(columns, priorities, stream), timeout)

    async def sample(
        self,
        batch_size: int,
        *,
        beta: float = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> Batch:
        """Draw a batch, once the limiter allows it and the buffer has the rows.

        Cancelling it draws nothing.

        Raises:
            ValueError: the limiter or the buffer's capacity could never allow this batch.
            TimeoutError: it could not be drawn within `timeout` seconds.
        """
        return await self._draw(plan_rows(self._buffer, batch_size, beta, replace), timeout)

    async def sample_windows(
        self,
        batch_size: int,
        *,
        length: int,
        by: str | tuple[str, ...],
        pad: bool = False,
        beta: float = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> Batch:
        """Draw windows, once the limiter allows `batch_size * length` rows. Padding is not counted.

        It raises what `sample` does, and cancelling it draws nothing.
        """
        draw = plan_windows(self._buffer, batch_size, length, by, pad, beta, replace)
        return await self._draw(draw, timeout)

    async def sample_groups(
        self,
        count: int,
        *,
        by: str | tuple[str, ...],
        beta: float = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> list[Batch]:
        """Draw whole groups, once the limiter allows a row for each.

        All their rows count as drawn, so one call may pass a tolerance; the next then waits.
        It raises what `sample` does, and cancelling it draws nothing.
        """
        return await self._draw(plan_groups(self._buffer, count, by, beta, replace), timeout)

    async def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, timeout: float | None = None
    ) -> None:
        """Set the priorities of these rows. Cancelling it changes nothing."""
        await self._ready(timeout)
        self._buffer.update_priorities(ids, priorities)
        self._settle()

    async def get(self, ids: ArrayLike, *, timeout: float | None = None) -> Batch:
        """Return these rows, which do not count as drawn. Cancelling it changes nothing."""
        await self._ready(timeout)
        return self._buffer.get(ids)

    async def update(
        self, ids: ArrayLike, columns: Mapping[str, Any], *, timeout: float | None = None
    ) -> None:
        """Overwrite fields of these rows. Cancelling it changes nothing."""
        await self._ready(timeout)
        self._buffer.update(ids, columns)
        self._settle()  # rows may have changed their group

    async def delete(self, ids: ArrayLike, *, timeout: float | None = None) -> None:
        """Remove these rows. Cancelling it changes nothing."""
        await self._ready(timeout)
        self._buffer.delete(ids)
        self._settle()

    async def clear(self, *, timeout: float | None = None) -> None:
        """Remove every row; the limiter keeps its counts. Cancelling it changes nothing."""
        await self._ready(timeout)
        self._buffer.clear()
        self._settle()

    async def _pace(self) -> None:
        if self._pacer.due():
            await asyncio.sleep(0)
            self._pacer.reset()

    async def _ready(self, timeout: float | None = None) -> None:
        """Return once the buffer is free. Use it before awaiting anything else."""
        await self._pace()
        if self._paused:
            async with time_limit(check_timeout(timeout), self._describe):
                await self._until_resumed()

    async def _until_resumed(self) -> None:
        while self._paused:
            await self._resumed.wait()

    def _counts(self) -> Counts:
        return Counts(len(self), self._inserted, self._sampled)

    def _room(self, starved: bool) -> int:
        return min(self._limiter._room(self._counts(), starved), self._limiter._free(self._buffer))

    def _describe(self) -> str:
        text = self._limiter._describe(self._counts())
        if self._paused:
            text += "; it is paused for a snapshot"
        elif self._buffer._drawable < len(self._buffer):
            text += f"; only {self._buffer._drawable} of its rows can be drawn"
        return text

    def _settle(self) -> None:
        """After any change: let in the rows that now fit, and wake the sampler that is next."""
        while self._feeds and not self._paused:
            starved = bool(self._draws) and self._next_of(self._draws) is None
            room = self._room(starved)
            if room <= 0 and starved and self._limiter._make_room(self._buffer):
                room = self._room(starved)
            if room <= 0:
                break
            feed = self._feeds.popleft()
            self._inserted += feed.insert(self._buffer, room)
            if feed.waiting:
                self._feeds.append(feed)  # writers take turns
        if self._draws and (draw := self._next_of(self._draws)):
            draw.turn.notify()

    # Writing

    def _offer(self, feed: Feed, rows: Rows) -> None:
        """Queue at least one row behind the feed's others, and insert what fits."""
        if not feed.waiting:
            self._feeds.append(feed)
        feed.append(rows)
        self._settle()

    def _withdraw(self, feed: Feed) -> None:
        if feed in self._feeds:
            self._feeds.remove(feed)

    def _close(self, feed: Feed) -> None:
        """Drop the waiting rows of a writer that has gone, and end its streams."""
        self._withdraw(feed)
        if self._paused:
            self._owners_to_close.append(feed.owner)
        else:
            self._buffer._close_owner(feed.owner)
        self._settle()

    async def _write(self, rows: Rows, timeout: float | None) -> NDArray[np.int64]:
        timeout = check_timeout(timeout)
        ids = np.empty(len(rows), np.int64)
        progress = Signal()

        def record(first_id: int, count: int, finished: bool) -> None:
            stop = len(ids) - feed.waiting
            ids[stop - count : stop] = np.arange(first_id, first_id + count)
            if finished:
                progress.notify()

        def describe() -> str:
            added = len(ids) - feed.waiting
            return f"room to write ({added} of {len(ids)} rows were added): {self._describe()}"

        feed = Feed(LOCAL_OWNER, LOCAL_NAME, record)
        if len(rows):
            self._offer(feed, rows)
        try:
            if feed.waiting:
                async with time_limit(timeout, describe):
                    await progress.wait()
        except TimeoutError:
            if feed.waiting:  # else the last row went in as the time ran out
                raise
        finally:
            self._withdraw(feed)
        return ids

    # Drawing

    async def _draw(self, draw: Draw[_T], timeout: float | None) -> _T:
        self._check(draw)
        timeout = check_timeout(timeout)
        await self._pace()
        if not self._is_next(draw):
            async with time_limit(timeout, lambda: f"{draw.what}: {self._describe()}"):
                await self._wait_for_turn(draw)
        return self._take(draw)

    def _check(self, draw: Draw[Any]) -> None:
        """Refuse a request that no amount of waiting would satisfy."""
        if refusal := self._limiter._refusal(draw.rows, draw.least):
            raise ValueError(refusal)
        if not self._paused:
            draw.probe()  # raises for a field that cannot name groups

    def _next_of(self, draws: list[Draw[Any]]) -> Draw[Any] | None:
        # The limiter serves in order, or small batches would starve large ones. A draw that
        # lacks rows is passed over, because the others' draws are what lets writers add them.
        if self._paused:
            return None
        counts = self._counts()
        for draw in draws:
            if not self._limiter._allows(counts, draw.rows):
                return None
            if draw.possible():
                return draw
        return None

    def _is_next(self, draw: Draw[Any]) -> bool:
        return self._next_of([*self._draws, draw]) is draw

    async def _wait_for_turn(self, draw: Draw[Any]) -> None:
        """Return when `draw` is next. Call `_take` or `_settle` before awaiting anything else."""
        self._draws.append(draw)
        try:
            self._settle()
            while self._next_of(self._draws) is not draw:
                await draw.turn.wait()
                if self._next_of(self._draws) is not draw:
                    self._settle()  # the turn has passed to a draw that nobody has woken
        except BaseException:
            self._draws.remove(draw)
            self._settle()
            raise
        self._draws.remove(draw)

    def _take(self, draw: Draw[_T]) -> _T:
        try:
            drawn = draw.take()
            self._sampled += draw.count(drawn)
            return drawn
        finally:
            self._settle()

    # Starting and saving. Cancelling any of these waits for its thread.

    async def _begin_serving(self) -> None:
        """Make sure that no id from an earlier server names a row that it did not name then."""
        await self._until_resumed()
        if not self._served:
            if len(self._buffer):
                self._tag = Tag(self._buffer)
            else:
                renumber(self._buffer)
            self._served = True

    async def _save(self, path: str | os.PathLike[str]) -> None:
        """Save the rows and the counts, or raise `OSError` and leave `path` as it was."""
        await self._lend(lambda: _snapshot.save(self._buffer, path, metadata=self._metadata()))

    async def _restore(self, path: str | os.PathLike[str]) -> None:
        """Fill the empty buffer from what `_save` wrote. It raises what `rbcore.load` does."""
        await self._fill(lambda: _snapshot.restore(path, into=self._buffer))

    async def _write_snapshot(self, file: BinaryIO) -> None:
        await self._lend(lambda: _snapshot.write(self._buffer, file, metadata=self._metadata()))

    async def _read_snapshot(self, file: BinaryIO) -> None:
        await self._fill(lambda: _snapshot.read(file, into=self._buffer))

    def _metadata(self) -> dict[str, int]:
        return {"rows_inserted": self._inserted, "rows_sampled": self._sampled}

    async def _fill(self, read: Callable[[], _snapshot.Snapshot]) -> None:
        def fill() -> None:
            if held := len(self._buffer):
                raise ValueError(
                    f"the buffer already holds {held} rows, so a snapshot cannot be restored into "
                    "it. Start with an empty buffer, and add first rows only if it stays empty."
                )
            counts = read().metadata
            _snapshot.close_writers(self._buffer)
            renumber(self._buffer)
            self._served, self._tag = True, None
            self._inserted = counts.get("rows_inserted", len(self._buffer))
            self._sampled = counts.get("rows_sampled", 0)

        await self._lend(fill)

    def _reset(self) -> None:
        self._buffer.clear()
        self._inserted = self._sampled = 0

    async def _lend(self, work: Callable[[], None]) -> None:
        """Pause the table while `work` has the buffer on a thread."""
        await self._until_resumed()
        self._size_at_pause = len(self._buffer)
        self._paused = True
        try:
            await on_thread(work)
        finally:
            self._paused = False
            while self._owners_to_close:
                self._buffer._close_owner(self._owners_to_close.pop())
            self._resumed.notify()
            self._settle()
