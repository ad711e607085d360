"""One writer's rows on their way into a table."""

from collections import deque
from collections.abc import Callable

from rbcore._buffer import ArrayBuffer
from rbcore._rows.schema import Rows

LOCAL_OWNER = 0  # the owner of what goes through the buffer's own add and extend
LOCAL_NAME = "local"  # what the status calls code in the server's own process


class Feed:
    """Validated chunks, in order, that wait for the limiter.

    `on_insert(first_id, count, finished)` hears of each run of rows that goes in, and whether it
    finished a chunk. It runs inside the table's bookkeeping, so it must not call the table.
    """

    def __init__(
        self, owner: int, client: str, on_insert: Callable[[int, int, bool], None]
    ) -> None:
        self.owner = owner
        self.client = client
        self.waiting = 0
        self._on_insert = on_insert
        self._chunks: deque[Rows] = deque()
        self._start = 0

    def append(self, rows: Rows) -> None:
        self._chunks.append(rows)
        self.waiting += len(rows)

    def close(self) -> None:
        """Let go of the waiting rows, which `waiting` still counts, and of the writer."""
        self._chunks.clear()
        self._on_insert = lambda first_id, count, finished: None

    def insert(self, buffer: ArrayBuffer, room: int) -> int:
        """Insert up to `room` rows of the oldest chunk, and return how many."""
        rows = self._chunks[0]
        count = min(room, len(rows) - self._start)
        first_id = buffer._insert(rows, self.owner, self._start, self._start + count)
        self._start += count
        self.waiting -= count
        finished = self._start == len(rows)
        if finished:
            self._chunks.popleft()
            self._start = 0
        self._on_insert(first_id, count, finished)
        return count
