"""The one path from a caller to a table, for the server's own process and for clients alike."""

import asyncio
import bisect
import enum
import functools
import sys
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from aionet._internal import Line
from rbcore._rows.casting import flat_columns, flat_priorities
from rbcore._rows.portable import from_portable
from rbcore.service._table.changes import (
    NO_CALL,
    Ack,
    Change,
    Clear,
    Count,
    Delete,
    Ids,
    Release,
    SetPriorities,
    Update,
    UseUp,
)
from rbcore.service._table.draws import Draw, Drawn, Scanned
from rbcore.service._table.gate import Gate
from rbcore.service._table.ids import ShardTag, Tag

_T = TypeVar("_T")


class Outlet(Protocol):
    """Where a caller's batches go. None is made while it is `busy`."""

    @property
    def busy(self) -> bool: ...
    async def until_idle(self) -> None: ...


class Use(enum.Enum):
    """What becomes of the rows that a draw chooses from a table with `max_uses`."""

    SPENT = enum.auto()
    # Spent as well, but its call has to be settled. A queue's rows go back unless they arrive.
    CONFIRMED = enum.auto()
    TAKEN = enum.auto()


class Access:
    """One caller's calls on one table. They take effect in the order made, or not at all.

    Only what the limiter holds back is passed by later calls. Each coroutine here runs straight
    through if it can, and does not suspend again once it has had its effect. A change with the
    number of a `call` that the table has applied before is not applied again.

    Args:
        author: who this caller is to the table.
        name: what the status calls it.
        tag: how its ids differ from the buffer's, if they do.
    """

    def __init__(
        self,
        gate: Gate,
        author: int,
        name: str,
        tag: Tag | ShardTag | None = None,
        outlet: Outlet | None = None,
    ) -> None:
        self.gate, self.author, self.name = gate, author, name
        self.rows_sampled = 0
        self._contents, self._core = gate.contents, gate.contents.core
        self._tag, self._outlet = tag, outlet
        self._line = Line()

    @property
    def is_free(self) -> bool:
        """Whether a call would have its turn at once."""
        return not (self._line.length or self._is_held())

    async def in_order(
        self,
        step: Callable[[], _T],
        *,
        makes_batch: bool = False,
        fits: Callable[[], bool] | None = None,
        make_fit: Callable[[], None] | None = None,
    ) -> _T:
        """Call `step` after the caller's earlier ones, once the table can take it and it `fits`.

        If waiting would not help with that, `make_fit` is given the buffer on a thread.
        """
        outlet = self._outlet if makes_batch else None
        if self.is_free and not (outlet and outlet.busy) and (fits is None or fits()):
            return step()
        async with self._line:
            while True:
                if outlet and outlet.busy:
                    await outlet.until_idle()
                elif self._is_held():
                    await self.gate.a_while()
                elif fits is None or fits():
                    return step()
                else:
                    await (self.gate.lend(make_fit) if make_fit else self.gate.a_while())

    async def update_priorities(self, ids: Any, priorities: Any, *, call: int = NO_CALL) -> None:
        ids, priorities = flat_priorities(ids, priorities)
        rows = self._own_ids(ids)
        change = SetPriorities(rows, self._core.checker.priorities(priorities, len(rows)))
        await self.change(lambda: change, len(rows), call=call)

    async def update(self, ids: Any, columns: Any, *, call: int = NO_CALL) -> None:
        ids, columns = flat_columns(ids, from_portable(columns))
        rows, checker = self._own_ids(ids), self._core.checker

        def check() -> Update:  # in its turn, since an earlier call may yet set the schema
            checked = checker.columns(columns, len(rows))
            self.gate.check_update(checked)
            return Update(rows, checked)

        await self.change(check, len(rows), whole=True, call=call)

    async def delete(self, ids: Any, *, call: int = NO_CALL) -> None:
        if len(rows := self._own_ids(ids)):
            await self.change(lambda: Delete(rows), len(rows), call=call)
        else:
            await self.in_order(lambda: None)

    async def clear(self, *, call: int = NO_CALL) -> None:
        await self.change(Clear, -1, call=call)

    async def ack(self, ids: Any, *, call: int = NO_CALL) -> None:
        self.check_queue("ack")
        rows = self._own_ids(ids)
        await self.change(lambda: Ack(rows), call=call)

    async def release(self, ids: Any, missing: Any = None, *, call: int = NO_CALL) -> None:
        self.check_queue("release")
        change = self.gate.as_release(self._own_ids(ids), missing)
        await self.change(lambda: change, call=call)

    async def reserve(self, count: Any, *, call: int = NO_CALL) -> None:
        await self.in_order(lambda: None)
        await self.gate.reserve(count, self.author, call)

    async def release_all(self, *, call: int = NO_CALL) -> None:
        self.check_queue("release")
        await self.change(lambda: Release(None), call=call)

    async def change(
        self, make: Callable[[], Change], rows: int = 0, *, whole: bool = False, call: int = NO_CALL
    ) -> None:
        """Apply a change in its turn. `rows` and `whole` are as for `Core.can_spare`."""

        def step() -> None:
            self.check_journal()
            if not self._contents.has_applied(self.author, call):
                self.gate.apply(make(), self.author, call)

        await self.in_order(step, fits=functools.partial(self._core.can_spare, rows, whole))

    async def get(self, ids: Any, most_bytes: int = sys.maxsize) -> tuple[Any, ...]:
        """Return the columns, the ids and the weights."""
        given = self._core.checker.ids(ids)
        rows = given if self._tag is None else self._tag.remove(given)
        columns = await self.in_order(lambda: self._core.get(rows, most_bytes), makes_batch=True)
        return columns, given, np.ones(len(given), np.float32)

    async def ids(self) -> Ids:
        held = await self.in_order(self._core.ids, makes_batch=True)
        return held if self._tag is None else self._tag.apply(held)

    async def priorities(self, ids: Any) -> NDArray[np.float64]:
        rows = self._own_ids(ids)
        return await self.in_order(lambda: self._core.priorities(rows), makes_batch=True)

    async def as_added(self, ids: Any, most_bytes: int = sys.maxsize) -> Scanned:
        """Return the columns, the ids and any streams of those of these rows that are held."""
        read = functools.partial(self._core.as_added, self._own_ids(ids), most_bytes)
        columns, held, streams = await self.in_order(read, makes_batch=True)
        return columns, held if self._tag is None else self._tag.apply(held), streams

    async def draw(
        self,
        draw: Draw,
        use: Use = Use.SPENT,
        *,
        call: int = NO_CALL,
        wait: bool = True,
        choose: Callable[[], list[Drawn]] | None = None,
    ) -> list[Drawn]:
        """Draw once the limiter allows it. Without `wait`, return no batch if it does not now.

        `choose` takes the place of `draw.choose`, and may refuse what it finds at no loss.
        """
        gate, outlet = self.gate, self._outlet
        if use is Use.TAKEN:
            self.check_queue("take")
        gate.check_draw(draw)
        while not (self._is_next(draw) if self._is_ready_for(draw) else await self._in_turn(draw)):
            if not wait:
                return []
            await gate.until_next(draw, self.name)
            if not (outlet and outlet.busy):
                break
            gate.settle()
        try:
            if gate.consumes:
                self.check_journal()
            drawn = draw.choose(self._core) if choose is None else choose()
            ids = draw.ids_in(drawn)
        except BaseException:
            gate.settle()
            raise
        if self._tag is not None:
            drawn = [(columns, self._tag.apply(own), *rest) for columns, own, *rest in drawn]  # type: ignore[misc]
        change: Change
        if not gate.consumes:
            change = Count(len(ids))
        elif gate.queue is not None and use is not Use.SPENT:
            change = draw.lease(ids, drawn=use is Use.CONFIRMED)
        else:
            change = UseUp(ids, drawn if use is Use.CONFIRMED else None)
        gate.apply(change, self.author, call)
        self.rows_sampled += len(ids)
        return drawn

    async def offer(self, draw: Draw) -> tuple[int, float]:
        """Return how much of a draw could be had now, and the total that weighs this shard."""

        def is_too_many(count: int) -> bool:
            return not self.gate.is_next(msgspec.structs.replace(draw, count=count))

        most = draw.count
        if not await self._in_turn(draw):
            most = bisect.bisect_left(range(1, draw.count), True, key=is_too_many)
        return most, self._core.total

    async def await_offer(self, draw: Draw) -> None:
        """Return once the draw could be had, and draw nothing."""
        try:
            self.gate.check_draw(draw)
        except ValueError:
            await asyncio.Event().wait()  # Another shard has to make up for this one.
        if not await self._in_turn(draw):
            await self.gate.until_next(draw, self.name)
            self.gate.settle()

    def check_journal(self) -> None:
        if self._contents.journal is not None:
            self._contents.journal.check()

    def shows_unsynced(self, ids: Ids) -> bool:
        """Whether a crash could take back any of these rows."""
        first = self._contents.first_unsynced_id()
        if first is None:
            return False
        return int((ids if self._tag is None else self._tag.remove(ids)).max(initial=-1)) >= first

    def _is_ready_for(self, draw: Draw) -> bool:
        """Whether `_in_turn` would have no need to wait, for the commonest kind of draw."""
        outlet = self._outlet
        return draw.index is None and self.is_free and not (outlet and outlet.busy)

    def _is_next(self, draw: Draw) -> bool:
        if self.gate.consumes:
            self.check_journal()
        return self.gate.is_next(draw)

    def _in_turn(self, draw: Draw) -> Awaitable[bool]:
        step = functools.partial(self._is_next, draw)
        if (index := draw.index) is None:
            return self.in_order(step, makes_batch=True)
        fits = functools.partial(self._core.is_indexed, *index)
        build = functools.partial(self._core.build_index, *index)
        return self.in_order(step, makes_batch=True, fits=fits, make_fit=build)

    def _is_held(self) -> bool:
        gate, journal = self.gate, self._contents.journal
        if gate.paused or (journal is not None and journal.is_full):
            return True
        return gate.stalled and any(feed.author == self.author for feed in gate.feeds)

    def check_queue(self, operation: str) -> None:
        if self.gate.queue is None:
            raise ValueError(
                f"{operation} needs a table whose limiter is a Queue, but this one has "
                f"{self.gate.limiter!r}. Use sample, or make the table with limiter=Queue()."
            )

    def _own_ids(self, ids: Any) -> Ids:
        checked = self._core.checker.ids(ids)
        return checked if self._tag is None else self._tag.remove(checked)
