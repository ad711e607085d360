"""The client's end of sampling from one table: prefetches, and keeps what a cancelled call drew."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbcore import Batch
from rbcore.service._client.connection import Call, Connection, Wait
from rbcore.service._table.ids import FIRST_TAGGED
from rbcore.service._trees import map_columns

# Columns, ids, and the weights for a beta of 1.
Drawn = tuple[dict[str, Any], NDArray[np.int64], NDArray[np.float32]]

# An operation, and the arguments that say what it draws.
Request = tuple[Any, ...]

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
        # Calls that no task waits for, oldest first, by request.
        self._unclaimed: dict[Request | None, deque[Call]] = {}
        self._last_request: Request | None = None

    @property
    def rows_lost(self) -> int:
        """How many rows were used up for this client and never handed to it."""
        if not self._consumes:
            return 0
        calls = [call for queue in self._unclaimed.values() for call in queue]
        return sum(int((ids >= 0).sum()) for call in calls for ids in _ids(call))

    async def sample(self, size: int, beta: float, replace: bool, wait: Wait) -> Batch:
        request = ("sample", size, replace)
        # Rows that a draw has used up exist nowhere else, so they go to a call of any shape.
        queue = self._queue(None if self._consumes else request)
        parts: list[Drawn] = []
        missing = size
        try:
            while missing > 0:
                if part := await self._next_part(queue, ("sample", missing, replace), wait):
                    parts.append(part)
                    missing -= len(part[1])
        except BaseException:
            queue.extendleft(Call(done=True, value=part) for part in reversed(parts))
            raise
        if len(parts) == 1 and missing == 0:
            columns, ids, weights = parts[0]
        else:
            columns, ids, weights = _regroup(parts, size, queue)
        self._top_up(queue, request)
        return Batch(columns, ids, (weights / weights.max()) ** np.float32(beta))

    async def sample_windows(self, args: tuple[Any, ...], beta: float, wait: Wait) -> Batch:
        columns, ids, weights, mask = await self._draw_whole(("sample_windows", *args), wait)
        return Batch(columns, ids, weights ** np.float32(beta), mask)

    async def sample_groups(self, args: tuple[Any, ...], beta: float, wait: Wait) -> list[Batch]:
        groups = await self._draw_whole(("sample_groups", *args), wait)
        return [Batch(each, ids, weights ** np.float32(beta)) for each, ids, weights in groups]

    def restart(self, info: dict[str, Any]) -> None:
        """Go on with a new server. Only rows that a draw has used up are worth keeping."""
        self.discard(None)
        self._consumes = info["consumes"]
        if not info["prefetchable"]:
            self._prefetch = 0

    def stop_prefetching(self) -> None:
        self._prefetch = 0
        self.discard(None)

    def discard(self, ids: NDArray[Any] | None) -> None:
        """Drop the prefetched batches that hold any of these rows, or with None all of them."""
        if self._consumes:
            return
        for queue in self._unclaimed.values():
            for call in list(queue):
                if ids is None or any(_may_overlap(each, ids) for each in _ids(call)):
                    queue.remove(call)

    def _queue(self, key: Request | None) -> deque[Call]:
        if key not in self._unclaimed:
            # Rows that a draw has used up are never dropped.
            if len(self._unclaimed) >= _KEPT_SHAPES and not self._consumes:
                del self._unclaimed[min(self._unclaimed, key=lambda k: len(self._unclaimed[k]))]
            self._unclaimed[key] = deque()
        return self._unclaimed[key]

    async def _draw_whole(self, request: Request, wait: Wait) -> Any:
        """Draw what cannot be cut up, and so can only go to a call with the same arguments."""
        queue = self._queue(request)
        drawn = None
        while drawn is None:
            drawn = await self._next_part(queue, request, wait)
        self._top_up(queue, request)
        return drawn

    async def _next_part(self, queue: deque[Call], request: Request, wait: Wait) -> Any:
        """Return what the oldest unclaimed call drew, or else a new one. That may be None."""
        inherited = bool(queue)
        if inherited:
            call = queue.popleft()
        else:
            call = await self._connection.submit(wait, *self._message(request, True))
        try:
            await self._connection.until_done(call, wait)
        except BaseException:
            self._connection.withdraw(call)
            queue.appendleft(call)
            raise
        return call.value if inherited else call.result()

    def _top_up(self, queue: deque[Call], request: Request) -> None:
        if request == self._last_request:  # one call is no reason to expect another
            # These never wait at the server, where they would keep real calls from their turn.
            while len(queue) < self._prefetch and self._connection.has_slot(request[0]):
                queue.append(self._connection.start(*self._message(request, False)))
        self._last_request = request

    def _message(self, request: Request, wait: bool) -> tuple[Any, ...]:
        return request[0], self._table, *request[1:], wait, self._max_bytes


def _ids(call: Call) -> Iterator[NDArray[np.int64]]:
    """The ids in each batch that a call has drawn."""
    if call.value:
        for batch in call.value if isinstance(call.value, list) else [call.value]:
            yield batch[1]


def _may_overlap(drawn: NDArray[np.int64], given: NDArray[Any]) -> bool:
    # Only the server can match a buffer's own id to the tagged one that clients get.
    if drawn.max() >= FIRST_TAGGED and (given < FIRST_TAGGED).any():
        return True
    return bool(np.isin(drawn, given).any())


def _regroup(parts: list[Drawn], size: int, queue: deque[Call]) -> Drawn:
    """Join `parts` into one batch of `size` rows, and put any others back in `queue`."""
    joined = [map_columns(lambda *a: np.concatenate(a), *each) for each in zip(*parts, strict=True)]

    def cut(rows: slice) -> Drawn:
        columns, ids, weights = (map_columns(lambda a: a[rows].copy(), each) for each in joined)
        return columns, ids, weights

    if len(joined[1]) > size:
        queue.appendleft(Call(done=True, value=cut(slice(size, None))))
    return cut(slice(size))
