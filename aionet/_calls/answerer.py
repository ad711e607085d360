"""The answering end of numbered calls. docs/reference/wire-protocol.md has the messages."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from aionet._calls.conversation import Conversation
from aionet._errors import ProtocolError
from aionet._settings import QUEUE_BYTES

_SHORT_TEXT = 200


def open_bytes_limit(conversation: Conversation) -> int:
    """A call is refused while its client's open ones hold this much in their arguments."""
    return max(conversation.channel.outbox.max_message_bytes, 2 * QUEUE_BYTES)


class Request:
    """A call that is owed one answer. Any after the first is dropped.

    Attributes:
        on_withdrawn: called if the caller stops waiting, or has gone, before the answer.
        is_committed: it has had its effect, and so can no longer be withdrawn.
    """

    __slots__ = (
        "answerer",
        "args",
        "is_committed",
        "number",
        "on_withdrawn",
        "operation",
        "size",
        "task",
    )

    def __init__(
        self, answerer: "Answerer", number: int, operation: str, args: tuple[Any, ...], size: int
    ) -> None:
        self.answerer, self.number, self.size = answerer, number, size
        self.operation, self.args = operation, args
        self.is_committed = False
        self.task: asyncio.Task[None] | None = None
        self.on_withdrawn: Callable[[Request], object] | None = None

    def answer(self, value: object) -> None:
        self.answerer.answer(self, value)

    def fail(self, error: BaseException) -> None:
        self.answerer.fail(self, error)

    def answer_with(self, work: Awaitable[object], *, at_once: bool = False) -> None:
        """Answer with what `work` returns or raises. Withdrawing the call cancels it.

        `at_once` is for the library's own work, which ends as soon as it is cancelled. It starts
        as in `Tasks.start`, so that later calls cannot overtake this one. Work that commits
        the call has to see to its answer.
        """
        tasks = self.answerer.conversation.tasks
        if not at_once:
            self.task = tasks.spawn(self._await(work))
            self.task.add_done_callback(lambda _: self._ended(work))
        elif rest := tasks.start(self._await(work)):
            self.on_withdrawn = lambda _: rest.cancel()

    async def _await(self, work: Awaitable[object]) -> None:
        try:
            value = await work
        except Exception as error:
            self.fail(error)
        except asyncio.CancelledError as cancellation:
            if self.task is None or self.task.cancelling():
                raise
            self.fail(cancellation)  # of something that the work awaited
        else:
            if not self.is_committed:
                self.answer(value)

    def _ended(self, work: Awaitable[object]) -> None:
        # A task that is cancelled before its first turn runs none of its code.
        if asyncio.iscoroutine(work):
            work.close()
        elif asyncio.isfuture(work):
            work.cancel()
        self.task = None
        self.answer(None)


class Answerer:
    """Keeps one peer's open calls, within their bounds.

    Args:
        start: begins a call, and may raise its error.
        describe: gives an error's kind and text, for the caller.
        slots: the most calls that the peer may have open.
        copy: whether results may change after they are given, and so have to be copied.
    """

    def __init__(
        self,
        conversation: Conversation,
        start: Callable[[Request], object],
        describe: Callable[[Request, BaseException], tuple[str, str]],
        *,
        slots: int,
        copy: bool,
    ) -> None:
        self.conversation = conversation
        self._start, self._describe = start, describe
        self._slots, self._copy = slots, copy
        self._open: dict[int, Request] = {}
        self._open_bytes = 0
        self._postponed: dict[Request, None] = {}
        self._unread: deque[int] = deque()  # where each answer that a busy peer lacks ends

    def handle(self, message: object) -> None:
        """Act on a call or a withdrawal, and raise `ProtocolError` for anything else."""
        match message:
            # Class patterns, as below, would cost every call a microsecond more.
            case (kind, number, operation, args) if (
                type(kind) is type(operation) is str
                and kind == "call"
                and type(number) is int
                and type(args) is tuple
            ):
                self._begin(number, operation, args)
            case (str("withdraw"), int(number)):
                if (request := self._open.get(number)) and not request.is_committed:
                    self._withdraw(request)
            case _:
                raise ProtocolError("it sent a message of an unknown form")

    def start_when_idle(self, request: Request) -> None:
        """Start a call again once the peer has read its answers, so that no more pile up."""
        if not self._postponed:
            self.conversation.tasks.spawn(self._start_postponed())
        self._postponed[request] = None
        request.on_withdrawn = self._postponed.pop

    def stop(self) -> None:
        """Withdraw every open call, and answer none of them."""
        requests, self._open = self._open, {}
        for request in requests.values():
            self._withdraw(request)
        # The collector counts objects, not bytes: cycles would pin many clients' buffers.
        self._start = lambda request: None
        self._describe = lambda request, error: ("", "")

    def answer(self, request: Request, value: object) -> None:
        if self._open.get(request.number) is request:
            try:
                self._close(request, ("result", request.number, value))
            except Exception as error:
                error.add_note("The call ran, but its result could not be sent.")
                self.fail(request, error)

    def fail(self, request: Request, error: BaseException) -> None:
        if self._open.get(request.number) is not request:
            return
        kind, text = self._describe(request, error)
        text = text.encode(errors="backslashreplace").decode()
        for told in (text, f"{text[:_SHORT_TEXT]}...", ""):
            with contextlib.suppress(ValueError):  # it exceeds max_message_bytes
                self._close(request, ("error", request.number, kind, told))
                return
        self.conversation.channel.abort("max_message_bytes leaves no room for an answer")

    def _begin(self, number: int, operation: str, args: tuple[Any, ...]) -> None:
        conversation = self.conversation
        while self._unread and self._unread[0] <= conversation.channel.outbox.acknowledged:
            self._unread.popleft()
        if len(self._open) + len(self._unread) >= self._slots:
            raise ProtocolError("it has too many calls open")
        if number in self._open:
            raise ProtocolError("it reused the number of an open call")
        held, size = self._open_bytes, conversation.message_bytes
        request = self._open[number] = Request(self, number, operation, args, size)
        self._open_bytes += size
        if held and held >= open_bytes_limit(conversation):
            excess = f"this client's open calls hold {held} bytes, which exceeds max_message_bytes."
            self.fail(request, ValueError(f"{excess} Make fewer at once, or raise it."))
        else:
            self._try_start(request)

    def _try_start(self, request: Request) -> None:
        try:
            self._start(request)
        except Exception as error:
            self.fail(request, error)

    async def _start_postponed(self) -> None:
        while self._postponed:
            await self.conversation.until_idle()
            if request := next(iter(self._postponed), None):
                del self._postponed[request]
                request.on_withdrawn = None
                self._try_start(request)
                await asyncio.sleep(0)

    def _withdraw(self, request: Request) -> None:
        if request.task is not None:
            # It stays open until it has ended, or a flood of withdrawals would have no bound.
            if not request.task.cancelling():
                request.task.cancel()
            return
        on_withdrawn, request.on_withdrawn = request.on_withdrawn, None
        if on_withdrawn is not None:
            on_withdrawn(request)
        self.answer(request, None)

    def _close(self, request: Request, answer: tuple[Any, ...]) -> None:
        conversation = self.conversation
        conversation.post(answer, copy=self._copy)
        del self._open[request.number]
        self._open_bytes -= request.size
        request.on_withdrawn = None
        if conversation.busy:
            self._unread.append(conversation.channel.outbox.queued)
