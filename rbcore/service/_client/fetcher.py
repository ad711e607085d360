"""The client's end of drawing from one table: prefetches, and keeps what a cancelled call drew."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from aionet._internal import Call
from rbcore.service._client.connection import Connection, Wait
from rbcore.service._table.changes import Ids
from rbcore.service._table.draws import Draw, Drawn, GroupDraw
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
        self._fit_to_server(info)

    @property
    def rows_lost(self) -> int:
        """How many rows were used up for this client and never handed to it."""
        if not self._consumes:
            return 0
        calls = [call for queue in self._unclaimed.values() for call in queue]
        return sum(int((drawn[1] >= 0).sum()) for call in calls for drawn in call.value or ())

    async def draw(self, draw: Draw, wait: Wait) -> list[Drawn]:
        if type(draw) is Draw and self._consumes:
            return [await self._draw_rows(draw, wait)]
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
        self.discard(None)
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

    def _fit_to_server(self, info: dict[str, Any]) -> None:
        self._consumes: bool = info["consumes"]
        self._gets_masses: bool = info.get("draw", False)
        if not info["prefetchable"]:
            self._prefetch = 0

    def _queue(self, key: Draw | None) -> deque[Call]:
        if key not in self._unclaimed:
            # Rows that a draw has used up are never dropped.
            if len(self._unclaimed) >= _KEPT_SHAPES and not self._consumes:
                del self._unclaimed[min(self._unclaimed, key=lambda k: len(self._unclaimed[k]))]
            self._unclaimed[key] = deque()
        return self._unclaimed[key]

    async def _draw_rows(self, draw: Draw, wait: Wait) -> Drawn:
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
            return parts[0]
        joined = _map_arrays(lambda *each: np.concatenate(each), *parts)
        if missing:
            rest = _map_arrays(lambda array: array[draw.count :].copy(), joined)
            queue.appendleft(Call(done=True, value=[rest]))
        batch: Drawn = _map_arrays(lambda array: array[: draw.count].copy(), joined)
        return batch

    async def _next(self, queue: deque[Call], draw: Draw, wait: Wait) -> list[Drawn]:
        """Return what the oldest unclaimed call drew, or else a new one. That may be nothing."""
        if inherited := bool(queue):
            call = queue.popleft()
        else:
            call = await self._connection.submit(wait, *self._message(draw, True))
            self._translated(call, draw)
        try:
            await self._connection.until(lambda: call.done, call.finished, wait)
        except BaseException:
            self._connection.caller.withdraw(call)
            queue.appendleft(call)
            raise
        return (call.value if inherited else call.result()) or []

    def _message(self, draw: Draw, wait: bool) -> tuple[Any, ...]:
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


def _may_overlap(drawn: Ids, given: Ids) -> bool:
    # Only the server can match a buffer's own id to the tagged one that clients get.
    if drawn.max() >= FIRST_TAGGED and (given < FIRST_TAGGED).any():
        return True
    return bool(np.isin(drawn, given).any())


def _map_arrays(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to each array, across batches that have the same fields."""
    first = trees[0]
    if isinstance(first, Mapping):
        return {key: _map_arrays(function, *(each[key] for each in trees)) for key in first}
    if isinstance(first, tuple):
        return tuple(_map_arrays(function, *items) for items in zip(*trees, strict=True))
    return None if any(each is None for each in trees) else function(*trees)
