"""A buffer behind a limiter: its calls, and saving it."""

import os
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aionet._internal import check_timeout
from rbcore import Batch, _snapshot
from rbcore._buffer import ArrayBuffer
from rbcore._rows.chunks import ChunkBuilder
from rbcore.service._table.draws import plan_groups, plan_rows, plan_windows
from rbcore.service._table.ids import Tag, renumber
from rbcore.service._table.limiters import Limiter, MinSize
from rbcore.service._table.turns import Turns


class Table(Turns):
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
        super().__init__(buffer, limiter)
        self._served = False
        self._tag: Tag | None = None

    @property
    def buffer(self) -> ArrayBuffer:
        """The buffer that it was given."""
        return self._buffer

    @property
    def limiter(self) -> Limiter:
        """The rule for who waits."""
        return self._limiter

    @property
    def rows_inserted(self) -> int:
        """How many rows have gone in through this table, from all writers."""
        return self._inserted

    @property
    def rows_sampled(self) -> int:
        """How many rows have been drawn through this table, prefetched ones included."""
        return self._sampled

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
        if timeout is not None:
            check_timeout(timeout)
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
