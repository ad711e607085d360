"""Decides whose turn it is to write to a buffer, or to draw from it."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from aionet._internal import Pacer, Signal, check_timeout, time_limit
from rbcore._buffer import ArrayBuffer
from rbcore._rows.schema import Rows
from rbcore.service._table.draws import Draw
from rbcore.service._table.feed import LOCAL_NAME, LOCAL_OWNER, Feed
from rbcore.service._table.limiters import Counts, Limiter
from rbcore.service._threads import on_thread

_T = TypeVar("_T")


class Turns:
    """The inside of a `Table`, which its own calls and a server's clients both go through."""

    def __init__(self, buffer: ArrayBuffer, limiter: Limiter) -> None:
        self._buffer = buffer
        self._limiter = limiter
        self._inserted = 0
        self._sampled = 0
        self._feeds: deque[Feed] = deque()
        self._draws: list[Draw[Any]] = []
        self._pacer = Pacer()
        # While a thread has the buffer, a call that takes its lock would block the loop.
        self._paused = False
        self._size_at_pause = 0
        self._resumed = Signal()
        self._owners_to_close: list[int] = []

    def __len__(self) -> int:
        return self._size_at_pause if self._paused else len(self._buffer)

    async def _pace(self) -> None:
        if self._pacer.due():
            await asyncio.sleep(0)
            self._pacer.reset()

    async def _ready(self, timeout: float | None) -> None:
        """Return once the buffer is free. Use it before awaiting anything else."""
        timeout = check_timeout(timeout)
        await self._pace()
        if self._paused:
            async with time_limit(timeout, self._describe):
                await self._until_resumed()

    async def _until_resumed(self) -> None:
        while self._paused:
            await self._resumed.wait()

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
