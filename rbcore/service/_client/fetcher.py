"""The client's end of drawing from one table: prefetches, and keeps what a cancelled call drew."""

import functools
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from aionet._internal import Call
from rbcore._rows.portable import from_portable, joined, part_of
from rbcore.service._client.connection import Connection, Wait
from rbcore.service._client.lane import LOST
from rbcore.service._client.receipts import Receipt
from rbcore.service._table.changes import Ids
from rbcore.service._table.draws import Draw, Drawn, GroupDraw, TakeRequest
from rbcore.service._table.ids import FIRST_TAGGED

_KEPT_SHAPES = 4


class Fetcher:
    def __init__(
        self,
        table: str,
        info: dict[str, Any],
        connection: Connection,
        prefetch: int,
        max_bytes: int,
    ) -> None:
        self._table = table
        self._connection = connection
        self._prefetch, self._max_bytes = prefetch, max_bytes
        # Calls that no task waits for, oldest first, by what they draw.
        self._unclaimed: dict[Draw | None, deque[Call]] = {}
        self._last_draw: Draw | None = None
        self._rows_dropped = 0
        self._fit_to_server(info)

    @property
    def rows_lost(self) -> int:
        """How many rows were used up for this client and never handed to it."""
        if not self._consumes:
            return 0
        calls = [call for queue in self._unclaimed.values() for call in queue]
        return _count_rows(calls)

    async def take(self, take: TakeRequest, wait: Wait, receipt: Receipt | None) -> list[Drawn]:
        message: tuple[Any, ...] = ("take", take.count, self._max_bytes)
        if take.max_tokens is not None or take.missing is not None:
            message += (take.max_tokens, take.missing)
        while not (drawn := await self._lease(message, wait, receipt)):
            pass
        return drawn

    async def reserve(self, count: int, wait: Wait) -> None:
        while not await self._lease(("reserve", count), wait, None):
            pass

    async def draw(self, draw: Draw, wait: Wait, receipt: Receipt | None) -> list[Drawn]:
        key = None if type(draw) is Draw and self._consumes else draw
        while self._leases and not self._unclaimed.get(key):
            if drawn := await self._lease(self._message(draw, True), wait, receipt):
                return drawn
        drawn = await (self._draw_whole(draw, wait) if key else self._draw_rows(draw, wait))
        if receipt is not None and self._consumes:

            def keep(arrived: bool) -> None:
                if not arrived:
                    self._queue(key).appendleft(Call(done=True, value=drawn))

            self._connection.receipts.expect(receipt, keep)
        return drawn

    async def _lease(
        self, message: tuple[Any, ...], wait: Wait, receipt: Receipt | None
    ) -> list[Drawn] | None:
        """Ask for a queue's rows, which go back unless the caller gets them."""
        connection = self._connection
        call = await connection.submit(wait, *message)
        try:
            await connection.until(lambda: call.done, call.finished, wait)
        except BaseException:
            connection.caller.withdraw(call)
            self._settle(call, False)
            raise

        def settle(arrived: bool) -> None:
            if not arrived or message[0] not in ("take", "reserve"):
                self._settle(call, arrived)

        drawn: list[Drawn] | None = call.result()
        if drawn:
            connection.receipts.expect(receipt, settle)
        elif call.value is LOST:
            settle(False)
        return drawn

    def _settle(self, call: Call, delivered: bool) -> None:
        if call.sent_bytes:
            self._connection.start(self._table, "settle", call.number, delivered)

    async def _draw_whole(self, draw: Draw, wait: Wait) -> list[Drawn]:
        # This cannot be cut up, and so can only go to a call with the same arguments.
        queue = self._queue(draw)
        while not (drawn := await self._next(queue, draw, wait)):
            pass
        if draw == self._last_draw:  # one call is no reason to expect another
            # These never wait for the limiter, where they would keep real calls from their turn.
            while len(queue) < self._prefetch and self._connection.has_slot("draw"):
                call = self._connection.start(self._table, *self._message(draw, False))
                queue.append(self._translated(call, draw))
        self._last_draw = draw
        return drawn

    def restart(self, info: dict[str, Any]) -> None:
        """Go on with a new server. Only rows that a draw has used up are worth keeping."""
        if not self._consumes:
            self._unclaimed.clear()
        self._fit_to_server(info)

    def stop_prefetching(self) -> None:
        self._prefetch = 0
        self.discard(None)

    def discard(self, ids: Ids | None) -> None:
        """Drop the prefetched batches that hold any of these rows, or with None all of them."""
        if self._consumes:
            return
        for queue in self._unclaimed.values():
            for call in list(queue):
                if ids is None or any(_may_overlap(each[1], ids) for each in call.value or ()):
                    queue.remove(call)
                    self._drop(call)

    def _drop(self, call: Call) -> None:
        """Tell the table that nobody has read a batch, or its limiter would count those rows."""
        if not call.done:
            call.on_done.append(self._drop)
            return
        self._rows_dropped += _count_rows([call])
        if self._rows_dropped and self._refunds and self._connection.has_slot("refund"):
            rows, self._rows_dropped = self._rows_dropped, 0
            self._connection.start(self._table, "refund", rows)

    def _fit_to_server(self, info: dict[str, Any]) -> None:
        self._consumes: bool = info["consumes"]
        self._gets_masses: bool = info.get("draw", False)
        self._has_any_data = "any_data" in info
        self._refunds = "settles" in info
        self._settles: bool = info.get("settles", False)
        self._leases = self._settles and info["queue"] is not None
        if not info["prefetchable"]:
            self._prefetch = 0

    def _queue(self, key: Draw | None) -> deque[Call]:
        if (queue := self._unclaimed.get(key)) is None:
            # Rows that a draw has used up are never dropped.
            if len(self._unclaimed) >= _KEPT_SHAPES and not self._consumes:
                shortest = min(self._unclaimed, key=lambda k: len(self._unclaimed[k]))
                for call in self._unclaimed.pop(shortest):
                    self._drop(call)
            queue = self._unclaimed[key] = deque()
        return queue

    async def _draw_rows(self, draw: Draw, wait: Wait) -> list[Drawn]:
        """Rows that a draw has used up exist nowhere else, so they go to a call of any size."""
        queue = self._queue(None)
        parts: list[Drawn] = []
        missing = draw.count
        try:
            while missing > 0:
                for part in await self._next(queue, Draw(missing, draw.replace), wait):
                    parts.append(part)
                    missing -= len(part[1])
        except BaseException:
            queue.extendleft(Call(done=True, value=[part]) for part in reversed(parts))
            raise
        if len(parts) == 1 and missing == 0:
            return parts
        columns = joined(*(from_portable(part[0]) for part in parts))
        ids = np.concatenate([part[1] for part in parts])
        masses = [part[2] for part in parts]
        all_masses = None if any(each is None for each in masses) else joined(*masses)

        def some(rows: slice) -> Drawn:
            own_masses = None if all_masses is None else all_masses[rows].copy()
            return part_of(columns, rows), ids[rows].copy(), own_masses, None

        if missing:
            queue.appendleft(Call(done=True, value=[some(slice(draw.count, None))]))
        return [some(slice(draw.count))]

    async def _next(self, queue: deque[Call], draw: Draw, wait: Wait) -> list[Drawn]:
        """Return what the oldest unclaimed call drew, or else a new one. That may be nothing."""
        if inherited := bool(queue):
            call = queue.popleft()
        else:
            call = await self._connection.submit(wait, *self._message(draw, True))
            self._translated(call, draw)
            if self._settles:
                call.on_done.append(functools.partial(self._confirm, call))
        try:
            if not call.done:
                await self._connection.until(lambda: call.done, call.finished, wait)
        except BaseException:
            if call.pool == "waiting":
                self._connection.caller.withdraw(call)
            queue.appendleft(call)
            raise
        if call.value is LOST and self._settles:
            queue.appendleft(recall := self._connection.start(self._table, "recall", call.number))
            recall.on_done.append(functools.partial(self._confirm, call))
        return (call.value if inherited else call.result()) or []

    def _confirm(self, draw: Call, answered: Call) -> None:
        if answered.value:
            self._settle(draw, True)

    def _message(self, draw: Draw, wait: bool) -> tuple[Any, ...]:
        if not (self._has_any_data or draw.is_released):
            raise ValueError(f"the server is too old to draw {draw} in that way. Upgrade it.")
        if self._gets_masses:
            return "draw", draw.operation, draw.args(), wait, self._max_bytes
        return draw.operation, *draw.args(), wait, self._max_bytes

    def _translated(self, call: Call, draw: Draw) -> Call:
        """Put the answer of a server without `draw` in the same form, with weights for masses."""

        def translate(call: Call) -> None:
            if call.value:
                batches = call.value if isinstance(draw, GroupDraw) else [call.value]
                call.value = [(*batch, None)[:4] for batch in batches]

        if not self._gets_masses:
            call.on_done.append(translate)
        return call


def _count_rows(calls: Iterable[Call]) -> int:
    return sum(int((drawn[1] >= 0).sum()) for call in calls for drawn in call.value or ())


def _may_overlap(drawn: Ids, given: Ids) -> bool:
    # Only the server can match a buffer's own id to the tagged one that clients get.
    if drawn.max() >= FIRST_TAGGED and (given < FIRST_TAGGED).any():
        return True
    return bool(np.isin(drawn, given).any())
