"""One table's chunks and calls on their way to the server, and to any that takes its place."""

from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

import aionet
from aionet._internal import Call, Caller
from rbcore.service._protocol import FOLLOWING_OPERATIONS, WAITING_OPERATIONS, chunk_cost

# What a waiting call ends with if a restart took its answer, and the server may have drawn for it.
LOST = ()

_NO_IDS = np.empty(0, np.int64)


def pool_of(operation: str) -> str:
    if operation in WAITING_OPERATIONS:
        return "waiting"
    return "following" if operation in FOLLOWING_OPERATIONS else "plain"


class Chunk(msgspec.Struct, eq=False):
    rows: int
    arrays: list[Any]
    cost: int
    end: int = 0  # once sent: how many rows the lane has sent with it

    def without(self, rows: int) -> "Chunk":
        """What is left after its first rows. The fingerprint, frames and values stay whole."""
        end = 4 if len(self.arrays) > 4 else 3  # Steps have links too.
        by_row = [array[rows:] for array in self.arrays[1:end]]
        arrays = [self.arrays[0], *by_row, *self.arrays[end:]]
        return Chunk(self.rows - rows, arrays, chunk_cost(arrays))


class Lane:
    """One table's chunks and calls, which leave in the order made.

    A chunk waits for credit. The calls behind it wait too, unless the limiter is what withholds
    that credit: one of them may be the draw that would return it.

    Attributes:
        on_sent: called after chunks have left.
    """

    def __init__(
        self,
        table: str | None,
        caller: Caller,
        can_send: Callable[[], bool],
        fail: Callable[[Exception], None],
    ) -> None:
        self.window = 0
        self.rows_sent = 0
        self.cost_sent = self.cost_done = self.cost_waiting = 0
        self.on_sent: Callable[[], object] = lambda: None
        self._table, self._caller, self._can_send, self._fail = table, caller, can_send, fail
        self._waiting: deque[Call | Chunk] = deque()
        # What has left and is not confirmed, in that order, and whether each has been sent twice.
        self._sent: dict[Call | Chunk, bool] = {}
        self._unconfirmed: deque[Chunk] = deque()
        self._is_probing = False

    def add_chunk(self, rows: int, arrays: list[Any]) -> None:
        cost = chunk_cost(arrays)
        self.cost_waiting += cost
        self._waiting.append(Chunk(rows, arrays, cost))
        self.advance()

    def confirm(self, rows: int, cost: int) -> None:
        """Take note that the server is done with the first `rows`, and this session's `cost`."""
        self.cost_done = cost
        while self._unconfirmed and self._unconfirmed[0].end <= rows:
            del self._sent[self._unconfirmed.popleft()]
        if self._waiting:
            self.advance()

    def add_call(self, call: Call) -> None:
        call.on_done.append(self._forget)
        self._waiting.append(call)
        self.advance()

    def advance(self) -> None:
        """Send all that may leave now."""
        waiting = self._waiting
        while waiting and self._can_send():
            if isinstance(head := waiting[0], Call):
                self._send_call(head)
            elif self.cost_sent - self.cost_done < self.window:
                waiting.popleft()
                self._send_chunk(head)
            else:
                self._probe()
                return

    def restart(self, loss: aionet.PeerLost) -> None:
        """For a server that does not know this client: put the unanswered calls first."""
        for chunk in self._unconfirmed:
            del self._sent[chunk]
        self._unconfirmed.clear()
        self.cost_sent = self.cost_done = 0
        for call, is_repeated in reversed(list(self._sent.items())):
            assert isinstance(call, Call)
            if call.withdrawn or call.pool != "plain":
                self._caller.finish(call)
            elif is_repeated:
                # No call does harm twice, but this one may be what ends the sessions.
                self._caller.finish(call, error=loss)
            else:
                self._sent[call] = True
                self._waiting.appendleft(call)
        for call in [each for each in self._waiting if isinstance(each, Call)]:
            if call.pool != "plain":
                self._caller.finish(call)  # as if withdrawn: whoever wants it asks again

    def resume(self, rows: int) -> None:
        """For a server that has this client's first `rows`: put all else that was sent first."""
        sent, self._sent = list(self._sent), {}
        self._unconfirmed.clear()
        self.rows_sent, self.cost_sent, self.cost_done = rows, 0, 0
        for each in reversed(sent):
            if isinstance(each, Chunk):
                if each.end > rows:
                    rest = each.without(max(0, each.rows - (each.end - rows)))
                    self.cost_waiting += rest.cost
                    self._waiting.appendleft(rest)
            elif each.pool == "waiting":
                self._caller.finish(each, LOST)
            elif each.withdrawn or each.pool == "probe":
                self._caller.finish(each)
            elif each not in self._waiting:
                self._waiting.appendleft(each)

    def _send_call(self, call: Call) -> None:
        self._waiting.remove(call)
        self._sent.setdefault(call, False)
        self._caller.send(call)

    def _send_chunk(self, chunk: Chunk) -> None:
        self.rows_sent = chunk.end = self.rows_sent + chunk.rows
        self.cost_waiting -= chunk.cost
        self.cost_sent += chunk.cost
        self._sent[chunk] = False
        self._unconfirmed.append(chunk)
        try:
            self._caller.conversation.post(("chunk", self._table, chunk.rows, chunk.arrays))
        except (TypeError, ValueError) as error:
            # Later rows must not go in as if these had.
            self._caller.conversation.channel.abort(f"the client could not send its rows: {error}")
            self._fail(error)
        self.on_sent()

    def _probe(self) -> None:
        """Find out whether the limiter holds back the rows that have been sent.

        An empty change is answered in its turn, when the table has taken all that it will.
        """
        if self._is_probing or not any(isinstance(each, Call) for each in self._waiting):
            return
        rows_sent = self.rows_sent

        def answered(call: Call) -> None:
            self._is_probing = False
            if self.rows_sent == rows_sent and self._can_send():
                for held in [each for each in self._waiting if isinstance(each, Call)]:
                    self._send_call(held)
            self.advance()

        self._is_probing = True
        probe = self._caller.prepare("delete", (self._table, _NO_IDS), "probe")
        probe.on_done += [self._forget, answered]
        self._sent[probe] = False
        self._caller.send(probe)

    def _forget(self, call: Call) -> None:
        self._sent.pop(call, None)
        if self._waiting and call in self._waiting:
            self._waiting.remove(call)
