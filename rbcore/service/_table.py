"""A buffer behind a limiter: decides whose turn it is to write or to draw."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aionet._pacer import Pacer
from aionet._tasks import Signal, time_limit
from rbcore import Batch
from rbcore._buffer import Buffer
from rbcore._chunks import ChunkBuilder
from rbcore._schema import Rows
from rbcore.service._checks import check_amount, check_count, check_timeout
from rbcore.service._feed import LOCAL_OWNER, Feed
from rbcore.service._limiters import Counts, Limiter, MinSize


@dataclass(eq=False, slots=True)
class Draw:
    """A request for a batch: what it costs the limiter, and how to get it from the buffer."""

    rows: int
    possible: Callable[[], bool]
    take: Callable[[], Batch]
    turn: Signal


class Table:
    """A buffer whose writers and samplers wait for each other, as `limiter` says.

    It fills the buffer that it is given. Go through the table from then on: the limiter does not
    count what is done to the buffer directly. A table belongs to one event loop.

    Only `add`, `extend` and `sample` ever wait. The other calls take `timeout=` so that a table
    can stand in for a client. All raise what the buffer's calls of the same name raise.
    """

    def __init__(self, buffer: Buffer, *, limiter: Limiter | None = None) -> None:
        if not isinstance(buffer, Buffer):
            raise TypeError(
                f"a table needs a ReplayBuffer or a TransitionBuffer, not {type(buffer).__name__}."
            )
        limiter = MinSize(1) if limiter is None else limiter
        if not isinstance(limiter, Limiter):
            raise TypeError(
                f"limiter must be a MinSize or a SamplesPerInsert, not {type(limiter).__name__}."
            )
        if limiter.min_size > buffer.capacity:
            raise ValueError(
                f"{limiter!r} waits for more rows than the buffer's capacity of "
                f"{buffer.capacity}. Lower min_size, or use a larger buffer."
            )
        self._buffer = buffer
        self._limiter = limiter
        self._inserted = 0
        self._sampled = 0
        self._feeds: deque[Feed] = deque()
        self._draws: list[Draw] = []
        self._pacer = Pacer()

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
        return len(self._buffer)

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
        if self._feeds or self._limiter._room(self._counts(), False) <= 0:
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
        draw = self._plan(batch_size, beta, replace)
        timeout = check_timeout(timeout)
        await self._pace()
        if not self._is_next(draw):
            async with time_limit(timeout, lambda: f"a batch of {draw.rows}: {self._describe()}"):
                await self._wait_for_turn(draw)
        return self._take(draw)

    async def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, timeout: float | None = None
    ) -> None:
        """Set the priorities of these rows. Cancelling it changes nothing."""
        await self._pace()
        self._buffer.update_priorities(ids, priorities)
        self._settle()

    async def get(self, ids: ArrayLike, *, timeout: float | None = None) -> Batch:
        """Return these rows, which do not count as drawn. Cancelling it changes nothing."""
        await self._pace()
        return self._buffer.get(ids)

    async def update(
        self, ids: ArrayLike, columns: Mapping[str, Any], *, timeout: float | None = None
    ) -> None:
        """Overwrite fields of these rows. Cancelling it changes nothing."""
        await self._pace()
        self._buffer.update(ids, columns)

    async def delete(self, ids: ArrayLike, *, timeout: float | None = None) -> None:
        """Remove these rows. Cancelling it changes nothing."""
        await self._pace()
        self._buffer.delete(ids)
        self._settle()

    async def clear(self, *, timeout: float | None = None) -> None:
        """Remove every row; the limiter keeps its counts. Cancelling it changes nothing."""
        await self._pace()
        self._buffer.clear()
        self._settle()

    async def _pace(self) -> None:
        if self._pacer.due():
            await asyncio.sleep(0)
            self._pacer.reset()

    def _counts(self) -> Counts:
        return Counts(len(self._buffer), self._inserted, self._sampled)

    def _describe(self) -> str:
        text = self._limiter._describe(self._counts())
        if self._buffer._drawable < len(self._buffer):
            text += f"; only {self._buffer._drawable} of its rows can be drawn"
        return text

    def _settle(self) -> None:
        """After any change: let in the rows that now fit, and wake the sampler that is next."""
        while self._feeds:
            starved = bool(self._draws) and self._next_of(self._draws) is None
            room = self._limiter._room(self._counts(), starved)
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

        feed = Feed(LOCAL_OWNER, record)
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

    def _plan(self, batch_size: int, beta: float, replace: bool) -> Draw:
        """Check a request for a batch, refusing one that no amount of waiting would satisfy."""
        rows = check_count("batch_size", batch_size)
        beta = check_amount("beta", beta)
        buffer = self._buffer
        uses = buffer.max_uses if replace else 1
        if uses is not None and rows > uses * buffer.capacity:
            rule = f"max_uses={uses}" if replace else "replace=False"
            raise ValueError(
                f"a buffer of capacity {buffer.capacity} can never give a batch of {rows} rows "
                f"with {rule}. Draw smaller batches, or use a larger buffer."
            )
        if refusal := self._limiter._refusal(rows):
            raise ValueError(refusal)
        return Draw(
            rows,
            lambda: buffer._can_sample(rows, replace),
            lambda: buffer.sample(rows, beta=beta, replace=replace),
            Signal(),
        )

    def _next_of(self, draws: list[Draw]) -> Draw | None:
        # The limiter serves in order, or small batches would starve large ones. A draw that
        # lacks rows is passed over, because the others' draws are what lets writers add them.
        counts = self._counts()
        for draw in draws:
            if not self._limiter._allows(counts, draw.rows):
                return None
            if draw.possible():
                return draw
        return None

    def _is_next(self, draw: Draw) -> bool:
        return self._next_of([*self._draws, draw]) is draw

    async def _wait_for_turn(self, draw: Draw) -> None:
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

    def _take(self, draw: Draw) -> Batch:
        try:
            batch = draw.take()
            self._sampled += draw.rows
            return batch
        finally:
            self._settle()
