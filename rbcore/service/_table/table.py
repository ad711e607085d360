"""`Table`: a buffer behind a limiter, as its own process calls it."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

import aionet
from aionet._internal import (
    Pacer,
    Signal,
    check_amount,
    check_count,
    check_timeout,
    time_limit,
    to_the_end,
)
from rbcore import Batch
from rbcore._buffer import ArrayBuffer
from rbcore._rows.chunks import ChunkBuilder
from rbcore._rows.schema import Rows
from rbcore.service._journal.journal import Journal
from rbcore.service._table.access import Access, Use
from rbcore.service._table.changes import LOCAL, Add, SetSchema, Settle
from rbcore.service._table.contents import Contents
from rbcore.service._table.draws import Draw, Drawn, GroupDraw, WindowDraw, scanned
from rbcore.service._table.gate import Gate
from rbcore.service._table.limiters import Limiter, MinSize

_T = TypeVar("_T")

LOCAL_NAME = "local"  # what the status calls code in the server's own process


class Table:
    """A buffer whose writers and samplers wait for each other, as `limiter` says.

    Give it to a `ReplayServer` to share it. Go through the table from then on, and from one event
    loop: the limiter does not count what is done to the buffer directly. A call's `TimeoutError`
    gives the limiter's state.

    On a server with a journal, rows are on disk after `flush`. Every other change but one of
    priorities returns once it is on disk, whatever its `timeout`, and stays made if it is cancelled
    during that last wait. If the journal has failed, changes raise `aionet.Error`.

    Args:
        buffer: the `ReplayBuffer` or `TransitionBuffer` that holds the rows.
        limiter: a `MinSize`, a `SamplesPerInsert` or a `Queue`. By default it is `MinSize(1)`.

    Raises:
        TypeError: `buffer` or `limiter` is of another kind.
        ValueError: the limiter cannot work with this buffer.

    Example::

        import rbcore
        from rbcore.service import MinSize, Table

        table = Table(rbcore.ReplayBuffer(1000), limiter=MinSize(3))
        await table.extend({"reward": [0.0, 0.5, 1.0]})
        batch = await table.sample(32, timeout=5)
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
        self._gate = self._new_gate(buffer, limiter)
        self._contents = self._gate.contents
        self._access = Access(self._gate, LOCAL, LOCAL_NAME)
        self._calls = itertools.count()
        self._unclaimed: list[tuple[Draw, list[Drawn]]] = []  # used up for calls since cancelled
        self._pacer = Pacer()

    def _new_gate(self, buffer: ArrayBuffer, limiter: Limiter) -> Gate:
        return Gate(Contents(buffer), limiter)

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

        Cancelling it takes the row back, unless it has just gone in. After a time-out it is not in.

        Args:
            row: a value for each field, as for the buffer's `add`.
            priority: by default, the largest that any row has had, or 1 at first.
            stream: for a `TransitionBuffer`, which of this writer's environments made the step.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.

        Raises:
            rbcore.SchemaError: a field does not fit the schema.
            ValueError: the priority is negative, NaN or infinite.
        """
        timeout = check_timeout(timeout)
        if self._pacer.due():
            await self._yield()
        gate, checker = self._gate, self._contents.core.checker
        if self._access.is_free and checker.has_schema and gate.has_room():
            return gate.apply(Add(checker.row(row, priority, stream), LOCAL, 0, 1))

        def copy() -> Rows:
            builder = ChunkBuilder(self._contents.core.description())
            builder.add(row, priority, stream)
            return checker.chunk(builder.take())

        return int((await self._write((row, priority, stream, True), copy, timeout))[0])

    async def extend(
        self,
        columns: Any,
        *,
        priorities: ArrayLike | None = None,
        stream: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> NDArray[np.int64]:
        """Check all the rows, add them as fast as the limiter allows, and return their ids.

        If it is cancelled or times out, the rows that have gone in stay, and the rest are taken
        back. A time-out says how many went in.

        Args:
            columns: each field with a leading axis of rows, as for the buffer's `extend`.
            priorities: one for each row, or one for all. The default is that of `add`.
            stream: for a `TransitionBuffer`, the environment of each step, or one for all.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.

        Raises:
            rbcore.SchemaError: a field does not fit the schema. No row is added.
            ValueError: a priority is negative, NaN or infinite. No row is added.
        """
        timeout = check_timeout(timeout)
        if self._pacer.due():
            await self._yield()
        checker = self._contents.core.checker
        first = (columns, priorities, stream, False)
        return await self._write(first, lambda: checker.rows(columns, priorities, stream), timeout)

    async def flush(self, *, timeout: float | None = None) -> None:
        """Return once the rows added so far are on disk, or at once if there is no journal.

        Cancelling it loses nothing.

        Args:
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.

        Raises:
            aionet.Error: the journal has failed.
        """
        timeout = check_timeout(timeout)
        if (journal := self._contents.journal) is not None:
            journal.check()
            async with time_limit(timeout, lambda: "the journal has not reached the disk"):
                await journal.sync()

    async def take(
        self,
        batch_size: int,
        *,
        timeout: float | None = None,
        max_tokens: int | None = None,
        missing: str | None = None,
    ) -> Batch:
        """Lease a queue's oldest rows. They stay in the table until `ack`, for nobody else.

        They go back to the front on `release`, when their holder leaves or is lost, or after the
        queue's `lease`. A table's own callers are one holder, "local". If it is cancelled or times
        out, it holds no rows.

        A `RolloutQueue` gives complete groups, oldest version first, with each group's rows
        together. It first drops those that are past `max_lag`.

        Args:
            batch_size: how many rows, a multiple of any `group_size`. It waits for all of them.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.
            max_tokens: for a `RolloutQueue`, stop before the group that would pass so many
                elements of the field "tokens". A longer group comes alone.
            missing: for a `RolloutQueue`, take from one row to `batch_size` that lack this late
                field, oldest first. The batch leaves out the late fields that any of them lacks.

        Raises:
            ValueError: the limiter is no `Queue`, or the queue could never give such a batch.
        """
        draw = self._gate.as_take(batch_size, max_tokens, missing)
        return (await self._draw(draw, 0.0, timeout, Use.TAKEN))[0]

    async def ack(self, ids: ArrayLike, *, timeout: float | None = None) -> None:
        """Remove rows that are done with from a queue, whoever holds them, even if nobody does.

        If it is cancelled or times out, it does all of it or nothing.

        Args:
            ids: the rows, or in a `RolloutQueue` their whole groups. Those that have gone count
                in `stale_updates`.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.

        Raises:
            ValueError: the table's limiter is no `Queue`.
        """
        await self._change(timeout, self._access.ack, ids)

    async def release(
        self, ids: ArrayLike, *, timeout: float | None = None, missing: str | None = None
    ) -> None:
        """Put rows that this process has taken back at the front of the queue, in order.

        If it is cancelled or times out, it does all of it or nothing.

        Args:
            ids: the rows, or for a `RolloutQueue`'s learner their whole groups. Other holders' are
                passed over, and those that have gone count in `stale_updates`.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.
            missing: for a `RolloutQueue`, the late field that they were taken for.

        Raises:
            ValueError: the table's limiter is no `Queue`.
        """
        await self._change(timeout, self._access.release, ids, missing)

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

        Args:
            batch_size: how many rows.
            beta: the exponent of `batch.weights`, from 0 for no correction to 1 for all of it.
            replace: whether a row may come more than once in the batch.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.

        Raises:
            ValueError: the limiter or the capacity could never allow this batch, or the table is
                a `RolloutQueue`.
        """
        return (await self._draw(Draw.of(batch_size, replace), beta, timeout))[0]

    async def sample_windows(
        self,
        batch_size: int,
        *,
        length: int,
        by: str | tuple[str, ...] | None = None,
        pad: bool = False,
        beta: float = 0.4,
        replace: bool = True,
        timeout: float | None = None,
        stride: int = 1,
        burn_in: int = 0,
    ) -> Batch:
        """Draw runs of consecutive rows of one episode, as the buffer's `sample_windows` does.

        The limiter has to allow `batch_size * length` rows, and does not count padding. The first
        call on a large table builds an index on a thread, and the table waits meanwhile.
        Cancelling it draws nothing.

        Args:
            batch_size: how many windows.
            length: the rows in each, after the burn-in.
            by: in a `ReplayBuffer`, the integer field that an episode's rows share, or a tuple of
                keys if it is nested. Two writers' episodes never mix.
            pad: let a window start at any row, and end in zeros where `batch.mask` is false.
            beta: the exponent of `batch.weights`, as for `sample`.
            replace: whether two windows may start at the same row.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.
            stride: windows start only at every nth row of an episode.
            burn_in: how many earlier rows come first.

        Raises:
            ValueError: the limiter or the capacity could never allow this batch.
            rbcore.SchemaError: `by` is not an integer field.
        """
        draw = WindowDraw.of(batch_size, length, by, pad, replace, stride, burn_in)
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
        """Draw a list of batches, each with all the rows that one group holds now.

        The limiter need only allow one row for each. All the rows count as drawn, so a call may
        pass a tolerance, and later draws wait the longer. Cancelling it draws nothing.

        Args:
            count: how many groups.
            by: the integer field that a group's rows share, or a tuple of keys if it is nested.
                Two writers' groups never mix.
            beta: the exponent of each batch's `weights`, as for `sample`.
            replace: whether a group may come more than once.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.

        Raises:
            ValueError: the limiter or the capacity could never allow so many.
            rbcore.SchemaError: `by` is not an integer field.
            TypeError: the buffer is a `TransitionBuffer`.
        """
        return await self._draw(GroupDraw.of(count, by, replace), beta, timeout)

    async def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, timeout: float | None = None
    ) -> None:
        """Set the priorities of these rows.

        If it is cancelled or times out, it does all of it or nothing.

        Args:
            ids: of any shape. -1 is passed over, and rows that have gone count in `stale_updates`.
            priorities: one for each id, or one for all.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.

        Raises:
            ValueError: a priority is negative, NaN or infinite.
        """
        await self._call(timeout, self._access.update_priorities, ids, priorities)

    async def get(self, ids: ArrayLike, *, timeout: float | None = None) -> Batch:
        """Return these rows, which do not count as drawn.

        Cancelling it changes nothing.

        Args:
            ids: the rows, as `batch.ids` names them.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.

        Raises:
            KeyError: a row has gone.
        """
        return Batch(*await self._call(timeout, self._access.get, ids))

    async def ids(self, *, timeout: float | None = None) -> NDArray[np.int64]:
        """Return the ids of the rows that are held, oldest first.

        Cancelling it changes nothing.

        Args:
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.
        """
        return await self._call(timeout, self._access.ids)

    async def priorities(
        self, ids: ArrayLike, *, timeout: float | None = None
    ) -> NDArray[np.float64]:
        """Return these rows' priorities, which are 1 under a sampler that ignores them.

        Cancelling it changes nothing.

        Args:
            ids: the rows, as `batch.ids` names them.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.

        Raises:
            KeyError: a row has gone.
        """
        return await self._call(timeout, self._access.priorities, ids)

    async def scan(
        self, batch_size: int = 4096, *, timeout: float | None = None
    ) -> AsyncIterator[Batch]:
        """Yield batches of the rows as they were added, oldest first, as the buffer's `scan` does.

        The limiter neither holds them back nor counts them. Cancelling it changes nothing.

        Args:
            batch_size: the most rows in a batch.
            timeout: the seconds after which a wait for one batch raises `TimeoutError`; None for
                no limit.
        """
        read = functools.partial(self._call, timeout, self._access.as_added)
        batch_size = check_count("batch_size", batch_size)
        async for batch in scanned(await self.ids(timeout=timeout), batch_size, read):
            yield batch

    async def update(
        self, ids: ArrayLike, columns: Mapping[str, Any], *, timeout: float | None = None
    ) -> None:
        """Overwrite fields of these rows.

        In a `RolloutQueue` it gives late fields, and ends the leases on them. The first value that
        is given stays. If it is cancelled or times out, it does all of it or nothing.

        Args:
            ids: of any shape. -1 is passed over, and rows that have gone count in `stale_updates`.
            columns: the new values of some or all fields, whose first axes are those of `ids`.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.

        Raises:
            rbcore.SchemaError: a column does not fit the schema.
            ValueError: a field of a `RolloutQueue` is not late.
        """
        await self._change(timeout, self._access.update, ids, columns)

    async def delete(self, ids: ArrayLike, *, timeout: float | None = None) -> None:
        """Remove these rows.

        If it is cancelled or times out, it does all of it or nothing.

        Args:
            ids: the rows, or in a `RolloutQueue` their whole groups. Those that have gone count
                in `stale_updates`.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.
        """
        await self._change(timeout, self._access.delete, ids)

    async def clear(self, *, timeout: float | None = None) -> None:
        """Remove every row. The limiter keeps its counts.

        If it is cancelled or times out, it does all of it or nothing.

        Args:
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.
        """
        await self._change(timeout, self._access.clear)

    async def _yield(self) -> None:
        await asyncio.sleep(0)
        self._pacer.reset()

    async def _call(
        self, timeout: float | None, call: Callable[..., Awaitable[_T]], *args: Any
    ) -> _T:
        timeout = check_timeout(timeout)
        if self._pacer.due():
            await self._yield()
        if timeout is None:
            return await call(*args)
        async with time_limit(timeout, self._gate.describe):
            return await call(*args)

    async def _change(
        self, timeout: float | None, call: Callable[..., Awaitable[None]], *args: Any
    ) -> None:
        await self._call(timeout, call, *args)
        if (journal := self._contents.journal) is not None:
            await journal.sync()

    async def _draw(
        self, draw: Draw, beta: float, timeout: float | None, use: Use = Use.SPENT
    ) -> list[Batch]:
        beta, timeout = check_amount("beta", beta), check_timeout(timeout)
        if self._pacer.due():
            await self._yield()
        for index, (asked, drawn) in enumerate(self._unclaimed):
            if asked == draw:
                del self._unclaimed[index]
                assert self._contents.journal is not None
                await self._see_to_disk(self._contents.journal, draw, drawn, next(self._calls))
                return draw.batches(drawn, beta)
        access, gate, call = self._access, self._gate, next(self._calls)
        if use is Use.SPENT and gate.queue is not None and self._contents.journal is not None:
            use = Use.CONFIRMED
        if timeout is None:
            drawn = await access.draw(draw, use, call=call)
        else:
            # A time limit costs more than a small draw, so try without one first.
            is_quick = access.is_free and draw.index is None
            drawn = await access.draw(draw, use, call=call, wait=False) if is_quick else []
            if not drawn:
                async with time_limit(timeout, lambda: f"{draw}: {gate.describe()}"):
                    drawn = await access.draw(draw, use, call=call)
        if gate.consumes and (journal := self._contents.journal) is not None:
            await self._see_to_disk(journal, draw, drawn, call)
        if use is Use.CONFIRMED:
            gate.apply_soon(Settle(call, delivered=True), LOCAL)
        return draw.batches(drawn, beta)

    async def _see_to_disk(
        self, journal: Journal, draw: Draw, drawn: list[Drawn], call: int
    ) -> None:
        try:
            await journal.sync()
        except BaseException:
            if self._gate.queue is None:
                self._unclaimed += [] if journal.failure else [(draw, drawn)]
            else:
                self._gate.apply_soon(Settle(call, delivered=False), LOCAL)
                # A restart takes a draw that is not settled for one that was delivered.
                with contextlib.suppress(aionet.Error):
                    await to_the_end(journal.sync())
            raise

    async def _write(
        self, first: tuple[Any, Any, Any, bool], check: Callable[[], Rows], timeout: float | None
    ) -> NDArray[np.int64]:
        """Add what `check` returns. `first` is what sets the schema, if there is none."""
        gate, checker = self._gate, self._contents.core.checker
        ids = np.empty(0, np.int64)
        all_in = Signal()

        def offer() -> None:
            nonlocal ids
            self._access.check_journal()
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
            if finished or not count:
                all_in.notify()

        def describe() -> str:
            added = f"{len(ids) - feed.waiting} of {len(ids)}" if len(ids) else "no"
            return f"room to write ({added} rows were added): {gate.describe()}"

        feed = gate.new_feed(LOCAL, LOCAL, LOCAL_NAME, record)
        try:
            if is_offered := self._access.is_free:
                offer()
            if feed.waiting or not is_offered:
                async with time_limit(timeout, describe):
                    if not is_offered:
                        await self._access.in_order(offer)
                    while feed.waiting:
                        self._access.check_journal()
                        if feed.error is not None:
                            raise feed.error
                        await all_in.wait()
        except TimeoutError:
            if feed.waiting or not len(ids):  # else the last row went in as the time ran out
                raise
        finally:
            gate.withdraw(feed)
        return ids
