"""The one path from a caller to a table, for the server's own process and for clients alike."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from aionet._internal import Line
from rbcore.service._table.changes import (
    Change,
    Clear,
    Delete,
    Ids,
    SetPriorities,
    Update,
    UseUp,
)
from rbcore.service._table.draws import Draw, Drawn
from rbcore.service._table.gate import Gate
from rbcore.service._table.ids import Tag

_T = TypeVar("_T")


class Outlet(Protocol):
    """Where a caller's batches go. None is made while it is `busy`."""

    @property
    def busy(self) -> bool: ...
    async def until_idle(self) -> None: ...


class Access:
    """One caller's calls on one table. They take effect in the order made, or not at all.

    Only what the limiter holds back is passed by later calls. Each coroutine here runs straight
    through if it can, and does not suspend again once it has had its effect.

    Args:
        name: what the status calls this caller.
        tag: how its ids differ from the buffer's, if they do.
    """

    def __init__(
        self, gate: Gate, name: str, tag: Tag | None = None, outlet: Outlet | None = None
    ) -> None:
        self.gate, self.name = gate, name
        self.rows_sampled = 0
        self._core = gate.contents.core
        self._tag, self._outlet = tag, outlet
        self._line = Line()

    @property
    def is_free(self) -> bool:
        """Whether a call would have its turn at once."""
        return not (self._line.length or self.gate.paused)

    async def in_order(self, step: Callable[[], _T], *, makes_batch: bool = False) -> _T:
        """Call `step` after the caller's earlier ones, while the table is not paused."""
        outlet = self._outlet if makes_batch else None
        if self.is_free and not (outlet and outlet.busy):
            return step()
        async with self._line:
            while self.gate.paused or (outlet and outlet.busy):
                await self.gate.until_resumed()
                if outlet:
                    await outlet.until_idle()
            return step()

    async def update_priorities(self, ids: Any, priorities: Any) -> None:
        rows = self._own_ids(ids)
        await self.change(SetPriorities(rows, self._core.checker.priorities(priorities, len(rows))))

    async def update(self, ids: Any, columns: Any) -> None:
        rows, checker = self._own_ids(ids), self._core.checker
        # Checked in its turn, since an earlier call may yet set the schema.
        await self.in_order(
            lambda: self.gate.apply(Update(rows, checker.columns(columns, len(rows))))
        )

    async def delete(self, ids: Any) -> None:
        await self.change(Delete(self._own_ids(ids)))

    async def clear(self) -> None:
        await self.change(Clear())

    async def change(self, change: Change) -> None:
        await self.in_order(lambda: self.gate.apply(change))

    async def get(self, ids: Any) -> tuple[Any, ...]:
        """Return the columns, the ids and the weights."""
        given = self._core.checker.ids(ids)
        rows = given if self._tag is None else self._tag.remove(given)
        columns = await self.in_order(lambda: self._core.get(rows), makes_batch=True)
        return columns, given, np.ones(len(given), np.float32)

    async def draw(
        self, draw: Draw, *, wait: bool = True, choose: Callable[[], list[Drawn]] | None = None
    ) -> list[Drawn]:
        """Draw once the limiter allows it. Without `wait`, return no batch if it does not now.

        `choose` takes the place of `draw.choose`, and may refuse what it finds at no loss.
        """
        gate, outlet = self.gate, self._outlet
        draw.check(gate.contents.buffer)
        gate.limiter._check_draw(draw.rows, draw.least)
        while not await self.in_order(lambda: gate.is_next(draw), makes_batch=True):
            if not wait:
                return []
            await gate.until_next(draw, self.name)
            if not (outlet and outlet.busy):
                break
            gate.settle()
        try:
            drawn = draw.choose(self._core) if choose is None else choose()
            use = UseUp(draw.ids_in(drawn))
        except BaseException:
            gate.settle()
            raise
        gate.apply(use)
        self.rows_sampled += len(use.ids)
        if self._tag is None:
            return drawn
        return [(columns, self._tag.apply(ids), *rest) for columns, ids, *rest in drawn]  # type: ignore[misc]

    def _own_ids(self, ids: Any) -> Ids:
        checked = self._core.checker.ids(ids)
        return checked if self._tag is None else self._tag.remove(checked)
