"""The calling end of numbered calls. docs/reference/wire-protocol.md has the messages."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from aionet._calls.conversation import Conversation
from aionet._errors import ProtocolError
from aionet._tasks import Signal

CALL_SLOTS = 256  # how many calls of one pool a client may have open


@dataclass(eq=False, slots=True)
class Call:
    """It is `done` once it has `value` or `error`. A withdrawn call may end with None."""

    number: int = -1
    message: tuple[Any, ...] = ()
    pool: Hashable = None
    sent_bytes: int = 0  # none until it has been sent
    withdrawn: bool = False
    done: bool = False
    value: Any = None
    error: Exception | None = None
    finished: Signal = field(default_factory=Signal)
    on_done: list[Callable[["Call"], object]] = field(default_factory=list)

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class Caller:
    """Keeps one client's open calls. `unpack` makes an error from the kind and text in an answer.

    Attributes:
        conversation: where calls go. An owner that replaces it deals with the open calls.
        failure: why no more answers will come.
        changed: notified when a call ends, and on failure.
        failed: notified on failure alone.
    """

    def __init__(self, conversation: Conversation, unpack: Callable[[str, str], Exception]) -> None:
        self.conversation = conversation
        self.open: dict[int, Call] = {}
        self.open_bytes = 0
        self.failure: Exception | None = None
        self.changed, self.failed = Signal(), Signal()
        self._unpack = unpack
        self._numbers = itertools.count()
        self._taken: defaultdict[Hashable, int] = defaultdict(int)

    def has_slot(self, pool: Hashable = None) -> bool:
        return self._taken[pool] < CALL_SLOTS

    def prepare(self, operation: str, args: tuple[Any, ...], pool: Hashable = None) -> Call:
        """Give a call its number and a slot, which must be free."""
        number = next(self._numbers)
        call = self.open[number] = Call(number, ("call", number, operation, args), pool)
        self._taken[pool] += 1
        return call

    def send(self, call: Call, *, copy: bool = False) -> None:
        """Post a prepared call. One that cannot be sent ends with that error."""
        outbox = self.conversation.channel.outbox
        before = outbox.queued_bytes
        try:
            self.conversation.post(call.message, copy=copy)
        except Exception as error:
            self.finish(call, error=error)
        else:
            size = outbox.queued_bytes - before
            self.open_bytes += size - call.sent_bytes
            call.sent_bytes = size

    def withdraw(self, call: Call) -> None:
        """Ask the server to stop. The call still ends, with its result or with None."""
        if not call.done and not call.withdrawn:
            call.withdrawn = True
            if call.sent_bytes:
                self.conversation.post(("withdraw", call.number))
            else:
                self.finish(call)

    def finish(self, call: Call, value: object = None, error: Exception | None = None) -> None:
        del self.open[call.number]
        self._taken[call.pool] -= 1
        self.open_bytes -= call.sent_bytes
        call.done, call.message, call.value, call.error = True, (), value, error
        call.finished.notify()
        self.changed.notify()
        while call.on_done:
            call.on_done.pop(0)(call)

    def handle(self, message: object) -> bool:
        """End the call that `message` answers. Return False for any other kind of message."""
        match message:
            # Class patterns, as below, would cost every call a microsecond more.
            case (kind, number, value) if (
                type(kind) is str and kind == "result" and type(number) is int
            ) and number in self.open:
                self.finish(self.open[number], value)
            case (kind, *_) if type(kind) is str and kind not in ("result", "error"):
                return False
            case (str("error"), int(number), str(kind), str(text)) if number in self.open:
                self.finish(self.open[number], error=self._unpack(kind, text))
            case _:
                raise ProtocolError("it sent a message of an unknown form")
        return True

    def fail(self, error: Exception) -> None:
        """End every wait, now and later, with `error`."""
        self.failure = self.failure or error
        self.changed.notify()
        self.failed.notify()
        for call in self.open.values():
            call.finished.notify()

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure.with_traceback(None)
