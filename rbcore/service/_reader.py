"""The client's end of sampling from one table: prefetches, and keeps what a cancelled call drew."""

from collections import deque
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbcore import Batch
from rbcore.service._connection import Call, Connection, Wait
from rbcore.service._trees import map_columns

# Columns, ids, and the weights for a beta of 1.
Drawn = tuple[dict[str, Any], NDArray[np.int64], NDArray[np.float32]]

_KEPT_SHAPES = 4


class Reader:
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
        self._max_bytes = max_bytes
        self._consumes: bool = info["consumes"]
        self._prefetch = prefetch if info["prefetchable"] else 0
        # Calls that no task waits for, oldest first, by batch size and `replace`.
        self._unclaimed: dict[Hashable, deque[Call]] = {}
        self._last_shape: Hashable = None

    @property
    def rows_lost(self) -> int:
        """How many rows were used up for this client and never handed to it."""
        if not self._consumes:
            return 0
        return sum(len(call.value[1]) for call in self._queue(None) if call.value)

    async def sample(self, size: int, beta: float, replace: bool, wait: Wait) -> Batch:
        shape = (size, replace)
        # Rows that a draw has used up exist nowhere else, so they go to a call of any shape.
        queue = self._queue(None if self._consumes else shape)
        parts: list[Drawn] = []
        missing = size
        try:
            while missing > 0:
                if part := await self._next_part(queue, missing, replace, wait):
                    parts.append(part)
                    missing -= len(part[1])
        except BaseException:
            queue.extendleft(Call(done=True, value=part) for part in reversed(parts))
            raise
        if len(parts) == 1 and missing == 0:
            columns, ids, weights = parts[0]
        else:
            columns, ids, weights = _regroup(parts, size, queue)
        if shape == self._last_shape:  # one call is no reason to expect another
            self._top_up(queue, size, replace)
        self._last_shape = shape
        return Batch(columns, ids, (weights / weights.max()) ** np.float32(beta))

    def stop_prefetching(self) -> None:
        self._prefetch = 0
        self.discard(None)

    def discard(self, ids: NDArray[Any] | None) -> None:
        """Drop the prefetched batches that hold any of these rows, or with None all of them."""
        if self._consumes:
            return
        for queue in self._unclaimed.values():
            for call in list(queue):
                if ids is None or (call.value and np.isin(call.value[1], ids).any()):
                    queue.remove(call)

    def _queue(self, key: Hashable) -> deque[Call]:
        if key not in self._unclaimed:
            if len(self._unclaimed) == _KEPT_SHAPES:
                del self._unclaimed[min(self._unclaimed, key=lambda k: len(self._unclaimed[k]))]
            self._unclaimed[key] = deque()
        return self._unclaimed[key]

    async def _next_part(
        self, queue: deque[Call], size: int, replace: bool, wait: Wait
    ) -> Drawn | None:
        """Return the oldest unclaimed call's rows, if it drew any, or else those of a new call."""
        inherited = bool(queue)
        if inherited:
            call = queue.popleft()
        else:
            call = await self._connection.submit(wait, "sample", *self._args(size, replace, True))
        try:
            await self._connection.until_done(call, wait)
        except BaseException:
            self._connection.withdraw(call)
            queue.appendleft(call)
            raise
        part: Drawn | None = call.value if inherited else call.result()
        return part

    def _top_up(self, queue: deque[Call], size: int, replace: bool) -> None:
        # These never wait at the server, where they would keep real calls from their turn.
        while len(queue) < self._prefetch and self._connection.has_slot("sample"):
            queue.append(self._connection.start("sample", *self._args(size, replace, False)))

    def _args(self, size: int, replace: bool, wait: bool) -> tuple[Any, ...]:
        return self._table, size, replace, wait, self._max_bytes


def _regroup(parts: list[Drawn], size: int, queue: deque[Call]) -> Drawn:
    """Join `parts` into one batch of `size` rows, and put any others back in `queue`."""
    joined = [map_columns(lambda *a: np.concatenate(a), *each) for each in zip(*parts, strict=True)]

    def cut(rows: slice) -> Drawn:
        columns, ids, weights = (map_columns(lambda a: a[rows].copy(), each) for each in joined)
        return columns, ids, weights

    if len(joined[1]) > size:
        queue.appendleft(Call(done=True, value=cut(slice(size, None))))
    return cut(slice(size))
