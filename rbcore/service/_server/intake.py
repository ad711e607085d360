"""The server's end of one client's writing to one table."""

import secrets
from collections import deque
from typing import Any

import numpy as np

from rbcore.service._outbox import Outbox
from rbcore.service._protocol import CALLER_ERRORS, chunk_cost, pack_error
from rbcore.service._table.feed import Feed
from rbcore.service._table.table import Table


class Violation(Exception):
    """The client broke the protocol, and its session ends."""


class Intake:
    """Takes chunks within the client's credit, and confirms their rows as they go in."""

    def __init__(self, name: str, table: Table, client: str, outbox: Outbox, window: int) -> None:
        self._name = name
        self._table = table
        self._outbox = outbox
        self._window = window
        # Random, so that it also differs from the owners in a buffer loaded from a file.
        self._feed = Feed(1 + secrets.randbits(62), client, self._confirm)
        self._costs: deque[int] = deque()
        self._cost_received = 0
        self._cost_done = 0
        self._rows_done = 0
        self._rows_rejected = 0

    @property
    def rows_inserted(self) -> int:
        return self._rows_done - self._rows_rejected

    @property
    def rows_waiting(self) -> int:
        return self._feed.waiting

    def receive(self, count: int, arrays: list[Any]) -> None:
        if self._cost_received - self._cost_done >= self._window:
            raise Violation("it sent more rows than it had credit for")
        if not 0 < count < 1 << 32 or not all(isinstance(each, np.ndarray) for each in arrays):
            raise Violation("it sent a malformed chunk")
        cost = chunk_cost(arrays)
        self._cost_received += cost
        try:
            rows = self._table.buffer._read_chunk(arrays)
        except CALLER_ERRORS as error:
            self._reject(count, cost, error)
            return
        if len(rows) != count:
            raise Violation(f"it sent {len(rows)} rows in a chunk of {count}")
        self._costs.append(cost)
        self._table._offer(self._feed, rows)

    def close(self) -> int:
        """End the client's streams, and return how many of its rows never went in."""
        self._table._close(self._feed)
        self._feed.close()
        return self._feed.waiting

    def _confirm(self, first_id: int, count: int, finished: bool) -> None:
        self._report(count, self._costs.popleft() if finished else 0)

    def _reject(self, count: int, cost: int, error: Exception) -> None:
        self._rows_rejected += count
        message = ("rejected", self._name, self._rows_rejected, *pack_error(error))
        self._outbox.put(message, replaces=message[:2])
        self._report(count, cost)

    def _report(self, count: int, cost: int) -> None:
        # Running totals, so that a client which is not reading is owed only the latest.
        self._rows_done += count
        self._cost_done += cost
        message = ("written", self._name, self._rows_done, self._cost_done)
        self._outbox.put(message, replaces=message[:2])
