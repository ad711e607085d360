"""`Server`: runs named handlers for its clients."""

import asyncio
import inspect
import traceback
from collections.abc import Callable, Mapping
from ssl import SSLContext
from types import TracebackType
from typing import Any, Self

from aionet import _settings
from aionet._calls.answerer import Answerer, Request
from aionet._calls.batched import Batched, Batcher
from aionet._calls.caller import CALL_SLOTS
from aionet._calls.conversation import Conversation, Host
from aionet._checks import check_name
from aionet._errors import NotOpen
from aionet._log import get_logger
from aionet._tasks import Tasks

_log = get_logger(__name__)

SERVICE = "calls/1"  # the handshake refuses any other version


class Server:
    """Answers the calls of `Client`s and `BlockingClient`s, while its `async with` block runs.

    Entering raises `OSError` if the address cannot be bound. Leaving cancels the handlers that
    still run, and their callers get `PeerLost`.

    Args:
        address: `tcp://host:port` or `unix://path`. Port 0 picks a free one; see `address`.
        handlers: by name, what to run for a call. Each takes one value and returns one, of any
            type that `Sender.send` takes. It is a plain function, which runs on the event loop
            and so must be quick, a coroutine function, or a `Batched`. A result is copied as the
            handler returns, so the handler may reuse its arrays.
        queue_bytes: the bound on each client's unread calls. While its unread answers take as
            much, no more of its calls start.
        max_message_bytes: the largest value or result. A client's own limit applies too.
        peer_timeout: how many seconds to wait for a client whose connection broke.
        token: the secret that clients must present.
        ssl: a server's TLS context.
        shared_memory: whether large arrays may pass through shared memory, on one host without TLS.

    Raises:
        TypeError, ValueError: an argument is of the wrong type, or out of range.

    Example::

        import aionet

        async def double(number):
            return 2 * number

        async with aionet.Server("tcp://127.0.0.1:0", {"double": double}) as server:
            async with aionet.Client(server.address) as client:
                assert await client.call("double", 21) == 42
    """

    def __init__(
        self,
        address: str,
        handlers: Mapping[str, Callable[[Any], Any] | Batched],
        *,
        queue_bytes: int = _settings.QUEUE_BYTES,
        max_message_bytes: int = _settings.MAX_MESSAGE_BYTES,
        peer_timeout: float = _settings.PEER_TIMEOUT,
        token: str | None = None,
        ssl: SSLContext | None = None,
        shared_memory: bool = True,
    ) -> None:
        if not isinstance(handlers, Mapping):
            raise TypeError('handlers must map names to functions, as in {"act": act}.')
        self._batches = Tasks()
        self._handlers: dict[str, Callable[[Any], Any] | Batcher] = {}
        for name, handler in handlers.items():
            if not (callable(handler) or isinstance(handler, Batched)):
                raise TypeError(
                    f"the handler {name!r} must be a function or a Batched, not {handler!r:.100}."
                )
            self._handlers[check_name("a handler", name)] = (
                Batcher(handler, self._batches) if isinstance(handler, Batched) else handler
            )
        settings = _settings.ChannelSettings(
            queue_bytes=queue_bytes,
            max_message_bytes=max_message_bytes,
            peer_timeout=peer_timeout,
            token=token,
            ssl=ssl,
            shared_memory=shared_memory,
        )
        self._host = Host(address, settings, SERVICE, self._serve)
        self._was_entered = False
        self._logged: BaseException | None = None

    @property
    def address(self) -> str:
        """The address for clients: once open, with the port that was bound."""
        return self._host.address

    async def __aenter__(self) -> Self:
        if self._was_entered:
            raise NotOpen("a Server can be entered once; make a new one")
        await self._host.open()
        self._was_entered = True
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            await self._host.close(error)
        finally:
            await self._batches.close()

    async def _serve(self, conversation: Conversation) -> None:
        answerer = Answerer(conversation, self._start, self._describe, slots=CALL_SLOTS, copy=True)
        try:
            await conversation.run(answerer.handle)
        finally:
            answerer.stop()

    def _start(self, request: Request) -> None:
        handler = self._handlers.get(request.operation)
        if handler is None:
            known = ", ".join(map(repr, self._handlers)) or "none"
            raise LookupError(
                f"there is no handler {request.operation!r:.100}. The server has {known}."
            )
        if len(request.args) != 1:
            raise TypeError(f"a call has one value, not {len(request.args)}.")
        conversation = request.answerer.conversation
        if conversation.channel.closed:
            return  # nobody could get its answer
        if conversation.busy:
            request.answerer.start_when_idle(request)
        elif isinstance(handler, Batcher):
            handler.add(request)
        else:
            _run(handler, request)

    def _describe(self, request: Request, error: BaseException) -> tuple[str, str]:
        if error is not self._logged:  # the calls of a batch share theirs
            _log.warning("a call failed", handler=request.operation[:100], exc_info=error)
            self._logged = error
            asyncio.get_running_loop().call_soon(setattr, self, "_logged", None)  # it pins frames
        return type(error).__name__, _text_of(error)


def _run(handler: Callable[[Any], Any], request: Request) -> None:
    try:
        result = handler(request.args[0])
    except asyncio.CancelledError as error:  # of a future that it read: nothing here is awaited
        request.fail(error)
        return
    if inspect.isawaitable(result):
        request.answer_with(result)
    else:
        request.answer(result)


def _text_of(error: BaseException) -> str:
    # The summary copes with an error whose own __str__ fails.
    summary = traceback.TracebackException(type(error), error, None, compact=True)
    notes = [note for note in summary.__notes__ or () if isinstance(note, str)]
    text = " ".join([str(summary), *notes])
    if notes:
        # The path to an unsendable result starts at the answer, which the user has never seen.
        text = text.replace("cannot send data[2]", "cannot send result", 1)
    return text
