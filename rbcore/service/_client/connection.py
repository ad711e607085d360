"""A client's calls and chunks on their way out, and waits that explain their time-outs."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

import aionet
from aionet._internal import Call, Caller, Conversation, Pacer, Signal, check_timeout
from rbcore.service._protocol import WAITING_OPERATIONS, Message, chunk_cost, unpack_error

# How long past a time-out the server gets to say what the wait was for.
GRACE = 0.5

_NO_IDS = np.empty(0, np.int64)


class Wait:
    """What one public call waits for, and the deadline that all its steps share."""

    def __init__(self, operation: str, table: str | None, timeout: float | None) -> None:
        self.operation = operation
        self.table = table
        self.timeout = check_timeout(timeout)
        self.grace_end: float | None = None
        self.deadline: float | None = None
        if self.timeout is not None:
            self.deadline = asyncio.get_running_loop().time() + self.timeout


class Connection:
    """What one client has asked, which outlasts the sessions that carry it.

    Attributes:
        is_ready: whether the server is known to fit this client's tables.
        broken_at: since when there has been no connection, if there is none.
        reported: notified when the server reports on written rows, and when a session ends.
    """

    def __init__(self, conversation: Conversation, address: str, pacer: Pacer) -> None:
        self.caller = Caller(conversation, unpack_error)
        self.pacer = pacer
        self.is_ready = True
        self.broken_at: float | None = None
        self.reported = Signal()
        self._address = address
        self._lanes: dict[str | None, Lane] = {}
        self._has_held_back = False

    def lane(self, table: str | None) -> "Lane":
        """The way to one table, or with None to the server itself."""
        if table not in self._lanes:
            self._lanes[table] = Lane(table, self)
        return self._lanes[table]

    def can_send(self) -> bool:
        """False while the connection is broken. What is kept back is safe if the server is lost."""
        if self.is_ready and self.caller.conversation.channel.connected:
            return True
        self._has_held_back = True
        return False

    async def watch(self) -> None:
        """Send what was kept back whenever this session's connection returns, until cancelled."""
        channel = self.caller.conversation.channel
        while True:
            if not channel.connected:
                self.broken_at = self.broken_at or asyncio.get_running_loop().time()
            else:
                self.broken_at = None
                if self._has_held_back:
                    self._has_held_back = False
                    for lane in self._lanes.values():
                        lane.advance()
                    self.reported.notify()
            await channel.moved.wait()

    def restart(self, loss: aionet.PeerLost) -> None:
        """Line up the open calls for a new session, which `watch` then sends them to."""
        for lane in self._lanes.values():
            lane.restart(loss)
        self.is_ready = self._has_held_back = True

    def fail(self, error: Exception) -> None:
        """End every wait, now and later, with `error`."""
        self.caller.fail(error)
        self.reported.notify()

    async def pace(self) -> None:
        """Let other tasks run, if they have not for a while."""
        if self.pacer.due():
            await asyncio.sleep(0)
            self.pacer.reset()

    def has_slot(self, operation: str) -> bool:
        return self.caller.has_slot(operation in WAITING_OPERATIONS)

    def start(self, table: str | None, operation: str, *args: Any) -> Call:
        """Make a call, for which there must be a slot. Its arguments' arrays are lent."""
        args = args if table is None else (table, *args)
        call = self.caller.prepare(operation, args, operation in WAITING_OPERATIONS)
        self.lane(table).add_call(call)
        return call

    async def submit(self, wait: Wait, operation: str, *args: Any) -> Call:
        """Start a call on `wait.table`, once there is a slot."""
        self.caller.check()
        if not self.has_slot(operation):
            await self.until(lambda: self.has_slot(operation), self.caller.changed, wait)
        return self.start(wait.table, operation, *args)

    async def outcome(self, call: Call, wait: Wait) -> Any:
        """Return a call's result. If the wait ends first, the call is withdrawn."""
        try:
            await self.until(lambda: call.done, call.finished, wait)
        finally:
            self.caller.withdraw(call)
        return call.result()

    async def call(self, wait: Wait, operation: str, *args: Any) -> Any:
        return await self.outcome(await self.submit(wait, operation, *args), wait)

    async def until(self, ready: Callable[[], bool], changed: Signal, wait: Wait) -> None:
        """Return, with no suspension since, when `ready()` holds. Cancelling changes nothing.

        Raises:
            TimeoutError: the deadline passed. It gives the server's reason, if that answers.
            aionet.PeerLost: the server has gone, and no other has come.
        """
        if ready() or await self._in_time(ready, changed, wait.deadline):
            return
        # The answer comes after those to earlier calls, so timeout=0 means "if possible now".
        reason = await self._ask_why(wait)
        if not ready():
            raise TimeoutError(
                f"{wait.operation} at {self._address} timed out after {wait.timeout:g} s: {reason}."
            )

    async def _in_time(
        self, ready: Callable[[], bool], changed: Signal, deadline: float | None
    ) -> bool:
        limit = contextlib.nullcontext() if deadline is None else asyncio.timeout_at(deadline)
        with contextlib.suppress(TimeoutError):
            async with limit:
                while not ready() and self.caller.failure is None:
                    await changed.wait()
        if ready():
            return True
        self.caller.check()
        return False

    async def _ask_why(self, wait: Wait) -> str:
        if wait.grace_end is None:
            wait.grace_end = asyncio.get_running_loop().time() + GRACE
        if self.can_send() and self.has_slot("explain"):
            call = self.start(wait.table, "explain", *([None] if wait.table is None else []))
            if await self._in_time(lambda: call.done, call.finished, wait.grace_end):
                return str(call.value or call.error)
        return "the server does not answer" if self.can_send() else "the connection is broken"


class Lane:
    """One table's chunks and calls, which leave in the order made.

    A chunk waits for credit. The calls behind it wait too, unless the limiter is what withholds
    that credit: one of them may be the draw that would return it.

    Attributes:
        on_sent: called after chunks have left.
    """

    def __init__(self, table: str | None, connection: Connection) -> None:
        self.window = 0
        self.rows_sent = 0
        self.cost_sent = self.cost_done = self.cost_waiting = 0
        self.on_sent: Callable[[], object] = lambda: None
        self._table, self._connection, self._caller = table, connection, connection.caller
        self._waiting: deque[Call | Message] = deque()
        self._sent: dict[Call, bool] = {}  # the open calls, and whether each has been sent twice
        self._is_probing = False

    def add_chunk(self, rows: int, arrays: list[Any]) -> None:
        self.cost_waiting += chunk_cost(arrays)
        self._waiting.append(("chunk", self._table, rows, arrays))
        self.advance()

    def add_call(self, call: Call) -> None:
        call.on_done.append(self._forget)
        self._waiting.append(call)
        self.advance()

    def advance(self) -> None:
        """Send all that may leave now."""
        waiting = self._waiting
        while waiting and self._connection.can_send():
            if isinstance(head := waiting[0], Call):
                self._send_call(head)
            elif self.cost_sent - self.cost_done < self.window:
                waiting.popleft()
                self._send_chunk(head)
            else:
                self._probe()
                return

    def restart(self, loss: aionet.PeerLost) -> None:
        """Put the unanswered calls first, in their order."""
        for call, is_repeated in reversed(list(self._sent.items())):
            if call.withdrawn or call.pool is not False:
                self._caller.finish(call)
            elif is_repeated:
                # No call does harm twice, but this one may be what ends the sessions.
                self._caller.finish(call, error=loss)
            else:
                self._sent[call] = True
                self._waiting.appendleft(call)
        for draw in [each for each in self._waiting if isinstance(each, Call) and each.pool]:
            self._caller.finish(draw)  # as if withdrawn: whoever wants it asks again

    def _send_call(self, call: Call) -> None:
        self._waiting.remove(call)
        self._sent.setdefault(call, False)
        self._caller.send(call)

    def _send_chunk(self, chunk: Message) -> None:
        cost = chunk_cost(chunk[3])
        self.rows_sent += chunk[2]
        self.cost_waiting -= cost
        self.cost_sent += cost
        try:
            self._caller.conversation.post(chunk)
        except (TypeError, ValueError) as error:
            # Later rows must not go in as if these had.
            self._caller.conversation.channel.abort(f"the client could not send its rows: {error}")
            self._connection.fail(error)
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
            if self.rows_sent == rows_sent and self._connection.can_send():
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
