"""A client's calls and chunks on their way out, and waits that explain their time-outs."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import aionet
from aionet._internal import Call, Caller, Conversation, Pacer, Signal, check_timeout
from rbcore.service._client.lane import Lane, pool_of
from rbcore.service._client.receipts import Receipts
from rbcore.service._client.tempo import running_tempo
from rbcore.service._protocol import unpack_error

# How long past a time-out the server gets to say what the wait was for.
GRACE = 0.5


class Wait:
    """What one public call waits for, and the deadline that all its steps share."""

    __slots__ = ("deadline", "grace_end", "operation", "table", "timeout")

    def __init__(self, operation: str, table: str | None, timeout: float | None) -> None:
        self.operation = operation
        self.table = table
        self.timeout = None if timeout is None else check_timeout(timeout)
        self.grace_end: float | None = None
        self.deadline: float | None = None
        if self.timeout is not None:
            self.deadline = asyncio.get_running_loop().time() + self.timeout


class Connection:
    """What one client has asked, which outlasts the sessions that carry it.

    Attributes:
        is_ready: whether the server is known to fit this client's tables.
        has_pieces: whether the server has the operations that move weights in pieces.
        refusal: why the server takes no changes, for as long as it lives.
        reported: notified when the server reports on written rows, and when a session ends.
    """

    def __init__(self, conversation: Conversation, address: str, pacer: Pacer) -> None:
        self.caller = Caller(conversation, unpack_error)
        self.pacer, self.tempo = pacer, running_tempo()
        self.is_ready = False
        self.has_pieces = True
        self.refusal: aionet.Error | None = None
        self.receipts = Receipts()
        self.reported = Signal()
        self._address = address
        self._lanes: dict[str | None, Lane] = {}
        self._has_held_back = self._is_yielding = False

    def lane(self, table: str | None) -> Lane:
        """The way to one table, or with None to the server itself."""
        if (lane := self._lanes.get(table)) is None:
            lane = self._lanes[table] = Lane(table, self.caller, self.can_send, self.fail)
        return lane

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
            if channel.connected and self._has_held_back:
                self._has_held_back = False
                for lane in list(self._lanes.values()):
                    lane.advance()
                self.reported.notify()
            await channel.moved.wait()

    def restart(self, loss: aionet.PeerLost) -> None:
        """Line up the open calls for a server that does not know this client."""
        for lane in list(self._lanes.values()):
            lane.restart(loss)

    def resume(self, rows: Mapping[str, int]) -> None:
        """Line up all that is unconfirmed, for a server that has these many rows in each table."""
        for table, lane in list(self._lanes.items()):
            lane.resume(rows.get(table or "", 0))

    def go_on(self) -> None:
        """Let `watch` send what has been lined up."""
        self.is_ready = self._has_held_back = True

    def fail(self, error: Exception) -> None:
        """End every wait, now and later, with `error`."""
        self.caller.fail(error)
        self.reported.notify()

    def must_yield(self) -> bool:
        """Once the pacer is due: False if the loop is known to have had a turn just now."""
        if self._is_yielding or self.tempo.due():  # no call may pass one that yields
            return True
        self.pacer.reset()
        return False

    async def pace(self) -> None:
        """Let other tasks run, if they have not for a while."""
        if self.pacer.due() and self.must_yield():
            self._is_yielding = True
            self.tempo.reset()
            try:
                await asyncio.sleep(0)
            finally:
                self._is_yielding = False
            self.tempo.reset()
            self.pacer.reset()

    def has_slot(self, operation: str) -> bool:
        pool = pool_of(operation)
        # A draw may need a call to follow it, and that one cannot wait.
        return self.caller.has_slot(pool) and (pool == "plain" or self.caller.has_slot("following"))

    def start(self, table: str | None, operation: str, *args: Any) -> Call:
        """Make a call, for which there must be a slot. Its arguments' arrays are lent."""
        args = args if table is None else (table, *args)
        call = self.caller.prepare(operation, args, pool_of(operation))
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
        if wait.deadline is None:
            while not ready():
                self.caller.check()
                await changed.wait()
                self.tempo.reset()
            return
        if ready() or await self._in_time(ready, changed, wait.deadline):
            return
        # The answer comes after those to earlier calls, so timeout=0 means "if possible now".
        reason = await self._ask_why(wait)
        if not ready():
            raise TimeoutError(
                f"{wait.operation} at {self._address} timed out after {wait.timeout:g} s: {reason}."
            )

    async def _in_time(self, ready: Callable[[], bool], changed: Signal, deadline: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while not ready() and self.caller.failure is None:
                    await changed.wait()
                    self.tempo.reset()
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
