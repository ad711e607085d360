"""`Client` and `BlockingClient`: call a `Server`'s handlers."""

import asyncio
import contextlib
from ssl import SSLContext
from types import TracebackType
from typing import Any, Self

from aionet import _settings
from aionet._calls.answerer import open_bytes_limit
from aionet._calls.caller import Call, Caller
from aionet._calls.conversation import Visit
from aionet._calls.loop_thread import LoopThread
from aionet._calls.server import SERVICE
from aionet._checks import check_name, check_timeout
from aionet._errors import NotOpen, RemoteError
from aionet._tasks import Line

_NOT_OPEN = "the Client is not open; use it inside `async with`"
_NO_LIMIT = contextlib.nullcontext()  # much quicker than asyncio.timeout(None)


class Client:
    """A connection to a `Server`, for an `async with` block. Tasks may share it.

    Entering raises `Refused` for a wrong token, name, version or certificate, and `TimeoutError`
    after `connect_timeout`. Leaving cancels the handlers of any calls that are still open.

    Args:
        address: the server's `address`.
        name: what the server's log calls this client. No two live clients may share one.
        queue_bytes: the bound on calls that have not reached the server, and on unread answers.
        max_message_bytes: the largest value or result. The server's own limit applies too.
        connect_timeout: how many seconds to keep trying the first connection.
        peer_timeout: how many seconds to keep trying after a connection broke.
        token: the secret that the server expects.
        ssl: a client's TLS context.
        shared_memory: whether large arrays may pass through shared memory, on one host without TLS.

    Raises:
        TypeError, ValueError: an argument is of the wrong type, or out of range.

    Example::

        import aionet

        async with aionet.Server("tcp://127.0.0.1:0", {"count": len}) as server:
            async with aionet.Client(server.address) as client:
                assert await client.call("count", "hello", timeout=60) == 5
    """

    def __init__(
        self,
        address: str,
        *,
        name: str | None = None,
        queue_bytes: int = _settings.QUEUE_BYTES,
        max_message_bytes: int = _settings.MAX_MESSAGE_BYTES,
        connect_timeout: float = _settings.CONNECT_TIMEOUT,
        peer_timeout: float = _settings.PEER_TIMEOUT,
        token: str | None = None,
        ssl: SSLContext | None = None,
        shared_memory: bool = True,
    ) -> None:
        settings = _settings.ChannelSettings(
            queue_bytes=queue_bytes,
            max_message_bytes=max_message_bytes,
            connect_timeout=connect_timeout,
            peer_timeout=peer_timeout,
            token=token,
            ssl=ssl,
            shared_memory=shared_memory,
        )
        self._address = address
        self._visit = Visit(address, settings, SERVICE, name)
        self._caller: Caller | None = None
        self._line = Line()  # of the calls that wait for room
        self._was_entered = False

    async def __aenter__(self) -> Self:
        if self._was_entered:
            raise NotOpen("a Client can be entered once; make a new one")
        self._was_entered = True
        conversation = await self._visit.open()
        self._caller = Caller(conversation, _unpack_error)
        self._most_open_bytes = open_bytes_limit(conversation) // 2
        conversation.tasks.spawn(_listen(self._caller))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._caller is not None:
            self._caller.fail(NotOpen(_NOT_OPEN))
        self._caller = None
        await self._visit.close(error)

    async def call(self, name: str, value: Any = None, *, timeout: float | None = None) -> Any:
        """Run a handler once, even if connections are cut, and return its result.

        Cancelling it, or running out of time, cancels the handler, unless that serves other calls
        too. The handler may have run by then.

        Args:
            name: the handler's name.
            value: what the handler gets, of any type that `Sender.send` takes. Leave it
                unchanged until this returns or raises.
            timeout: how many seconds to wait, for room to send and for the answer; None for no
                limit.

        Raises:
            RemoteError: the handler raised, its result could not be sent, or there is none.
            TypeError, ValueError: `value` cannot be sent. Other calls go on.
            PeerLost: the server has closed, died or restarted. The handler may have run. Every
                later call raises it too, so make a new client.
            TimeoutError: there was no answer within `timeout` seconds.
        """
        caller = self._caller
        if caller is None:
            raise NotOpen(_NOT_OPEN)
        if type(name) is not str:
            name = check_name("a handler", name)
        if timeout is not None:
            timeout = check_timeout(timeout)
        call = None
        try:
            async with _NO_LIMIT if timeout is None else asyncio.timeout(timeout):
                if self._line.length or not self._has_room(caller):
                    async with self._line:
                        await self._until_room(caller)
                call = _send(caller, name, value)
                while not call.done:
                    caller.check()
                    await call.finished.wait()
        except TimeoutError:
            cause = _cause_of_delay(caller, call)
            raise TimeoutError(
                f"calling {name!r} at {self._address} timed out after {timeout:g} s: {cause}"
            ) from None
        finally:
            if call is not None and not call.done:
                caller.withdraw(call)
        return call.result()

    def _has_room(self, caller: Caller) -> bool:
        fits = caller.has_slot() and caller.open_bytes < self._most_open_bytes
        return fits and not caller.conversation.busy

    async def _until_room(self, caller: Caller) -> None:
        while caller.failure is None and not self._has_room(caller):
            conversation = caller.conversation
            await (conversation.until_idle() if conversation.busy else caller.changed.wait())


def _send(caller: Caller, name: str, value: object) -> Call:
    caller.check()
    call = caller.prepare(name, (value,))
    caller.send(call, copy=True)
    if call.error is not None:
        # The path to a bad value starts at the message, which the user has never seen.
        call.error.args = (str(call.error).replace("data[3][0]", "value", 1),)
    return call


def _cause_of_delay(caller: Caller, call: Call | None) -> str:
    if not caller.conversation.channel.connected:
        return "the connection is broken"
    if call is None:
        return f"it was not sent, because this client's {len(caller.open)} open calls leave no room"
    return "it has not answered"


async def _listen(caller: Caller) -> None:
    # Any other kind of message than an answer comes from a later release.
    caller.fail(await caller.conversation.run(caller.handle))


def _unpack_error(kind: str, text: str) -> Exception:
    return RemoteError(f"{kind}: {text}" if text else kind, kind)


class BlockingClient:
    """A `Client` for a plain `with` block: the same arguments and `call`, without `await`.

    It has one thread of its own, which ends with the block. Threads may share it, but a forked
    child must make its own. It raises `RuntimeError` rather than block the event loop that runs
    its own server.

    Args:
        address, name, token, ssl, shared_memory: as for `Client`.
        queue_bytes, max_message_bytes, connect_timeout, peer_timeout: as for `Client`.

    Example::

        import asyncio

        import aionet

        def actor(address):  # usually in another process
            with aionet.BlockingClient(address) as client:
                return client.call("count", "hello")

        async with aionet.Server("tcp://127.0.0.1:0", {"count": len}) as server:
            assert await asyncio.to_thread(actor, server.address) == 5
    """

    def __init__(
        self,
        address: str,
        *,
        name: str | None = None,
        queue_bytes: int = _settings.QUEUE_BYTES,
        max_message_bytes: int = _settings.MAX_MESSAGE_BYTES,
        connect_timeout: float = _settings.CONNECT_TIMEOUT,
        peer_timeout: float = _settings.PEER_TIMEOUT,
        token: str | None = None,
        ssl: SSLContext | None = None,
        shared_memory: bool = True,
    ) -> None:
        self._client = Client(
            address,
            name=name,
            queue_bytes=queue_bytes,
            max_message_bytes=max_message_bytes,
            connect_timeout=connect_timeout,
            peer_timeout=peer_timeout,
            token=token,
            ssl=ssl,
            shared_memory=shared_memory,
        )
        self._thread = LoopThread(self._client, [address], "BlockingClient", "a Client")

    def __enter__(self) -> Self:
        self._thread.enter()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._thread.leave(error)

    def call(self, name: str, value: Any = None, *, timeout: float | None = None) -> Any:
        """Run a handler once, and return its result. It raises what `Client.call` does.

        Ctrl-C cancels the call, and the client stays usable.

        Args:
            name, value, timeout: as for `Client.call`.
        """
        return self._thread.call(self._client.call, name, value, timeout=timeout)
