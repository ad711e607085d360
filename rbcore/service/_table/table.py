"""`Table`: a buffer behind a limiter, as its own process calls it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aionet._internal import Pacer, Signal, check_amount, check_timeout, time_limit
from rbcore import Batch
from rbcore._buffer import ArrayBuffer
from rbcore._rows.chunks import ChunkBuilder
from rbcore._rows.schema import Rows
from rbcore.service._table.access import Access
from rbcore.service._table.changes import Add, Contents, SetSchema
from rbcore.service._table.draws import Draw, GroupDraw, WindowDraw
from rbcore.service._table.gate import Feed, Gate
from rbcore.service._table.limiters import Limiter, MinSize

_T = TypeVar("_T")

_LOCAL_OWNER = 0  # also of what goes through the buffer's own add and extend
_LOCAL_NAME = "local"  # what the status calls code in the server's own process


class Table:
    """A buffer whose writers and samplers wait for each other, as `limiter` says.

    It fills the buffer that it is given. Go through the table from then on: the limiter does not
    count what is done to the buffer directly. A table belongs to one event loop.

    Writing and sampling wait for the limiter. Every call also waits while the table is being
    saved, and raises `TimeoutError` after `timeout` seconds. Otherwise all raise what the buffer's
    calls of the same name raise.
    """

    def __init__(self, buffer: ArrayBuffer, *, limiter: Limiter | None = None) -> None:
        if not isinstance(buffer, ArrayBuffer):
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
        self._contents = Contents(buffer)
        self._gate = Gate(self._contents, limiter)
        self._access = Access(self._gate, _LOCAL_NAME)
        self._pacer = Pacer()

    def __len__(self) -> int:
        return self._gate.size

    @property
    def buffer(self) -> ArrayBuffer:
        """The buffer that it was given."""
        return self._contents.buffer

    @property
    def limiter(self) -> Limiter:
        """The rule for who waits."""
        return self._gate.limiter

    @property
    def rows_inserted(self) -> int:
        """How many rows have gone in through this table, from all writers."""
        return self._contents.inserted

    @property
    def rows_sampled(self) -> int:
        """How many rows have been drawn through this table, prefetched ones included."""
        return self._contents.sampled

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
        timeout = check_timeout(timeout)
        if self._pacer.due():
            await self._yield()
        gate, checker = self._gate, self._contents.core.checker
        if self._access.is_free and checker.has_schema and not gate.feeds and gate.room() > 0:
            return gate.apply(Add(checker.row(row, priority, stream), _LOCAL_OWNER, 0, 1))

        def copy() -> Rows:
            builder = ChunkBuilder(self._contents.core.description())
            builder.add(row, priority, stream)
            return checker.chunk(builder.take())

        return int((await self._write((row, priority, stream, True), copy, timeout))[0])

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
        timeout = check_timeout(timeout)
        if self._pacer.due():
            await self._yield()
        checker = self._contents.core.checker
        first = (columns, priorities, stream, False)
        return await self._write(first, lambda: checker.rows(columns, priorities, stream), timeout)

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
        return (await self._draw(Draw.of(batch_size, replace), beta, timeout))[0]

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
        draw = WindowDraw.of(batch_size, length, by, pad, replace)
        return (await self._draw(draw, beta, timeout))[0]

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
        return await self._draw(GroupDraw.of(count, by, replace), beta, timeout)

    async def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, timeout: float | None = None
    ) -> None:
        """Set the priorities of these rows. Cancelling it changes nothing."""
        await self._call(timeout, self._access.update_priorities, ids, priorities)

    async def get(self, ids: ArrayLike, *, timeout: float | None = None) -> Batch:
        """Return these rows, which do not count as drawn. Cancelling it changes nothing."""
        return Batch(*await self._call(timeout, self._access.get, ids))

    async def update(
        self, ids: ArrayLike, columns: Mapping[str, Any], *, timeout: float | None = None
    ) -> None:
        """Overwrite fields of these rows. Cancelling it changes nothing."""
        await self._call(timeout, self._access.update, ids, columns)

    async def delete(self, ids: ArrayLike, *, timeout: float | None = None) -> None:
        """Remove these rows. Cancelling it changes nothing."""
        await self._call(timeout, self._access.delete, ids)

    async def clear(self, *, timeout: float | None = None) -> None:
        """Remove every row; the limiter keeps its counts. Cancelling it changes nothing."""
        await self._call(timeout, self._access.clear)

    async def _yield(self) -> None:
        await asyncio.sleep(0)
        self._pacer.reset()

    async def _call(
        self, timeout: float | None, call: Callable[..., Awaitable[_T]], *args: Any
    ) -> _T:
        timeout = check_timeout(timeout)
        if self._pacer.due():
            await self._yield()
        if timeout is None or self._access.is_free:
            return await call(*args)
        async with time_limit(timeout, self._gate.describe):
            return await call(*args)

    async def _draw(self, draw: Draw, beta: float, timeout: float | None) -> list[Batch]:
        beta, timeout = check_amount("beta", beta), check_timeout(timeout)
        if self._pacer.due():
            await self._yield()
        access = self._access
        if timeout is None:
            return draw.batches(await access.draw(draw), beta)
        # A time limit costs more than a small draw, so try without one first.
        drawn = await access.draw(draw, wait=False) if access.is_free else []
        if not drawn:
            async with time_limit(timeout, lambda: f"{draw}: {self._gate.describe()}"):
                drawn = await access.draw(draw)
        return draw.batches(drawn, beta)

    async def _write(
        self, first: tuple[Any, Any, Any, bool], check: Callable[[], Rows], timeout: float | None
    ) -> NDArray[np.int64]:
        """Add what `check` returns. `first` is what sets the schema, if there is none."""
        gate, checker = self._gate, self._contents.core.checker
        ids = np.empty(0, np.int64)
        all_in = Signal()

        def offer() -> None:
            nonlocal ids
            if not checker.has_schema:
                if (schema := checker.infer(*first)) is None:
                    return
                gate.apply(SetSchema(schema))
            if len(rows := check()):
                ids = np.empty(len(rows), np.int64)
                gate.offer(feed, rows)

        def record(first_id: int, count: int, finished: bool) -> None:
            stop = len(ids) - feed.waiting
            ids[stop - count : stop] = np.arange(first_id, first_id + count)
            if finished:
                all_in.notify()

        def describe() -> str:
            added = f"{len(ids) - feed.waiting} of {len(ids)}" if len(ids) else "no"
            return f"room to write ({added} rows were added): {gate.describe()}"

        feed = Feed(_LOCAL_OWNER, _LOCAL_NAME, record)
        try:
            if is_offered := self._access.is_free:
                offer()
            if feed.waiting or not is_offered:
                async with time_limit(timeout, describe):
                    if not is_offered:
                        await self._access.in_order(offer)
                    if feed.waiting:
                        await all_in.wait()
        except TimeoutError:
            if feed.waiting or not len(ids):  # else the last row went in as the time ran out
                raise
        finally:
            gate.withdraw(feed)
        return ids
