"""The client's end of its sessions: numbered calls, and waits that explain their time-outs."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aionet
from aionet._internal import Channel, Pacer, Signal, Tasks, check_timeout
from rbcore.service._outbox import Outbox
from rbcore.service._protocol import CALL_SLOTS, WAITING_OPERATIONS, Message, unpack_error

# How long past a time-out the server gets to say what the wait was for.
GRACE = 0.5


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


@dataclass(eq=False, slots=True)
class Call:
    number: int = -1
    message: Message = ()
    repeated: bool = False  # whether it has outlived a session
    waiting: bool = False  # whether it holds one of the slots for calls that may wait for ever
    done: bool = False
    withdrawn: bool = False
    value: Any = None
    error: Exception | None = None
    finished: Signal = field(default_factory=Signal)

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class Connection:
    """The calls of one client, which outlast the sessions that carry them.

    `on_report` gets the server's messages that answer no call. `on_resume` is called when
    `can_send` holds again, ahead of the calls that have waited for that.
    """

    def __init__(
        self,
        channel: Channel,
        address: str,
        pacer: Pacer,
        on_report: Callable[[Message], None],
        on_resume: Callable[[], None],
    ) -> None:
        self.pacer = pacer
        self.outbox = Outbox(channel, self._report_unsendable)
        self.failure: Exception | None = None
        self.broken_at: float | None = None
        self._channel = channel
        self._address = address
        self._on_report = on_report
        self._on_resume = on_resume
        self._paused = False
        self._calls: dict[int, Call] = {}
        self._unsent: dict[int, Call] = {}
        self._numbers = itertools.count()
        self._slots = {False: CALL_SLOTS, True: CALL_SLOTS}
        self._reported = Signal()
        self._slot_freed = Signal()

    async def run(self) -> aionet.PeerLost | None:
        """Deliver what the server sends, until the session ends.

        Return the loss if another session could follow. Otherwise `failure` says why not.
        """
        tasks = Tasks()
        tasks.spawn(self.outbox.run())
        tasks.spawn(self._watch())
        try:
            while True:
                self._handle(await self._channel.recv())
        except aionet.PeerLost as loss:
            self.broken_at = self.broken_at or asyncio.get_running_loop().time()
            return None if self.failure else loss
        except aionet.Error as error:
            self.fail(error)
        except Exception as error:
            self._channel.abort(f"the server broke the replay protocol: {error!r}")
            self.fail(self._channel.failure or error)
        finally:
            await tasks.close()
        return None

    def replace(self, channel: Channel, loss: aionet.PeerLost) -> None:
        """Go on in a new session, once `run` is called again."""
        self._channel = channel
        self.outbox = Outbox(channel, self._report_unsendable)
        self._paused = True
        for number, call in list(self._calls.items()):
            if call.waiting:
                self._finish(number)  # as if withdrawn: whoever wants it asks again
            elif number not in self._unsent:
                # No call does harm twice, but this one may be what ends the sessions.
                if call.repeated:
                    self._finish(number).error = loss
                call.repeated = True
        self._unsent = dict(self._calls)
        self._reported.notify()

    def can_send(self) -> bool:
        """False while the connection is broken. What is kept back is safe if the server is lost."""
        self._paused = self._paused or not self._channel.connected
        return not self._paused

    async def _watch(self) -> None:
        while True:
            if not self._channel.connected:
                self.broken_at = self.broken_at or asyncio.get_running_loop().time()
            else:
                self.broken_at = None
                if self._paused:
                    self._resume()
                    continue
            await self._channel.progress.wait()

    def _resume(self) -> None:
        self._paused = False
        self._on_resume()
        unsent, self._unsent = self._unsent, {}
        for call in unsent.values():
            self._send(call)

    def _send(self, call: Call) -> None:
        if self.can_send():
            self.outbox.put(call.message)
        else:
            self._unsent[call.number] = call

    def fail(self, error: Exception) -> None:
        """End every wait, now and later, with `error`."""
        self.failure = self.failure or error
        self._reported.notify()
        self._slot_freed.notify()
        for call in self._calls.values():
            call.finished.notify()

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure.with_traceback(None)

    async def pace(self) -> None:
        """Let other tasks run, if they have not for a while."""
        if self.pacer.due():
            await asyncio.sleep(0)
            self.pacer.reset()

    def _handle(self, message: Message) -> None:
        match message:
            case ("result", number, value):
                self._finish(number).value = value
            case ("error", number, kind, text):
                self._finish(number).error = unpack_error(kind, text)
            case _:
                self._on_report(message)
                self._reported.notify()

    def _finish(self, number: int) -> Call:
        call = self._calls.pop(number)
        call.done = True
        call.message = ()
        call.finished.notify()
        self._slots[call.waiting] += 1
        self._slot_freed.notify()
        return call

    def _report_unsendable(self, message: Message, error: Exception) -> None:
        if message[0] == "call":
            self._finish(message[1]).error = error
        else:
            # Later rows must not go in as if these had.
            self._channel.abort(f"the client could not send its rows: {error}")
            self.fail(error)

    def has_slot(self, operation: str) -> bool:
        return self._slots[operation in WAITING_OPERATIONS] > 0

    def start(self, operation: str, *args: Any) -> Call:
        """Send a call, for which there must be a slot. Its arguments' arrays are lent."""
        number = next(self._numbers)
        message = ("call", number, operation, args)
        call = Call(number, message, waiting=operation in WAITING_OPERATIONS)
        self._calls[call.number] = call
        self._slots[call.waiting] -= 1
        self._send(call)
        return call

    def withdraw(self, call: Call) -> None:
        """Ask the server to stop waiting. The call still ends, with its result or with None."""
        if call.waiting and not call.done and not call.withdrawn:
            call.withdrawn = True
            if self._unsent.pop(call.number, None):
                self._finish(call.number)
            else:
                self.outbox.put(("withdraw", call.number))

    async def submit(self, wait: Wait, operation: str, *args: Any) -> Call:
        self.check()
        await self._until(lambda: self.has_slot(operation), self._slot_freed, wait)
        return self.start(operation, *args)

    async def call(self, wait: Wait, operation: str, *args: Any) -> Any:
        call = await self.submit(wait, operation, *args)
        try:
            await self.until_done(call, wait)
        finally:
            self.withdraw(call)
        return call.result()

    async def until_done(self, call: Call, wait: Wait) -> None:
        await self._until(lambda: call.done, call.finished, wait)

    async def until_reported(self, ready: Callable[[], bool], wait: Wait) -> None:
        """Wait for something that the server's reports on written rows bring about."""
        await self._until(ready, self._reported, wait)

    async def _until(self, ready: Callable[[], bool], changed: Signal, wait: Wait) -> None:
        """Return, with no suspension since, when `ready()` holds. Cancelling changes nothing.

        Raises:
            TimeoutError: the deadline passed. It gives the server's reason, if that answers.
            aionet.PeerLost: the server has gone, and no other has come.
        """
        if await self._in_time(ready, changed, wait.deadline):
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
        if ready():
            return True
        limit = contextlib.nullcontext() if deadline is None else asyncio.timeout_at(deadline)
        with contextlib.suppress(TimeoutError):
            async with limit:
                while not ready() and self.failure is None:
                    await changed.wait()
        if ready():
            return True
        self.check()
        return False

    async def _ask_why(self, wait: Wait) -> str:
        if wait.grace_end is None:
            wait.grace_end = asyncio.get_running_loop().time() + GRACE
        if self._channel.connected and self.has_slot("explain"):
            call = self.start("explain", wait.table)
            if await self._in_time(lambda: call.done, call.finished, wait.grace_end):
                return str(call.value or call.error)
        if self._channel.connected:
            return "the server does not answer"
        return "the connection is broken"
