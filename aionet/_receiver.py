"""`Receiver`: takes messages from many senders, in turn."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from ssl import SSLContext
from types import TracebackType
from typing import Literal, Self, TypeVar

from aionet import _settings
from aionet._channels.channel import Channel, PeerStats
from aionet._checks import LARGEST_LIMIT, check_count, check_timeout
from aionet._errors import EndOfStream, NotOpen, PeerLost
from aionet._log import get_logger
from aionet._protocols import STREAM_SERVICE, dialer_and_listener
from aionet._roster import Roster
from aionet._session.inbox import Message
from aionet._tasks import Signal, Tasks, time_limit

_log = get_logger(__name__)
_T = TypeVar("_T")


class Receiver:
    """Listens for senders, and queues their messages. Use it with `async with`.

    It fills its queues and acknowledges even while nobody calls `recv`. `async for` gives the
    messages, and ends where `recv` would raise `EndOfStream`. Entering raises `OSError` if the
    address cannot be bound. Leaving drops the messages that nobody read, and logs their number.

    Args:
        address: `tcp://host:port` or `unix://path`. Port 0 picks a free one; see `address`.
        senders: how many will come; any more are refused. With None, it serves whoever comes and
            never ends, and `recv` does not raise `PeerLost`.
        on_peer_lost: a function or coroutine function that gets each `PeerLost` as it happens.
            Leaving waits up to `peer_timeout` for it.
        queue_bytes: the bound on unread bytes, for each sender.
        max_message_bytes: the largest message that a sender may send.
        peer_timeout: how many seconds to wait for a sender whose connection broke, or `math.inf`.
        token: the secret that senders must present.
        ssl: a server's TLS context.
        shared_memory: whether large arrays may pass through shared memory, on one host without TLS.
        protocol: "dgl" speaks DGL's bare frames, and carries `aionet.dgl.RPCMessage`.

    Raises:
        TypeError, ValueError: an argument is of the wrong type, or out of range.

    Example::

        import aionet

        async with aionet.Receiver("tcp://127.0.0.1:0", senders=2) as receiver:
            for name in ("a", "b"):
                async with aionet.Sender(receiver.address, name=name) as sender:
                    await sender.send("hello")
            async for message in receiver:  # ends when both have finished
                print(message.sender, message.data)
    """

    def __init__(
        self,
        address: str,
        *,
        senders: int | None,
        on_peer_lost: Callable[[PeerLost], object] | None = None,
        queue_bytes: int = _settings.QUEUE_BYTES,
        max_message_bytes: int = _settings.MAX_MESSAGE_BYTES,
        peer_timeout: float = _settings.PEER_TIMEOUT,
        token: str | None = None,
        ssl: SSLContext | None = None,
        shared_memory: bool = True,
        protocol: Literal["aionet", "dgl"] = "aionet",
    ) -> None:
        if senders is not None:
            senders = check_count("senders", senders, most=LARGEST_LIMIT)
        if on_peer_lost is not None and not callable(on_peer_lost):
            raise TypeError(f"on_peer_lost must be a function or None, not {on_peer_lost!r}")
        settings = _settings.ChannelSettings(
            queue_bytes=queue_bytes,
            max_message_bytes=max_message_bytes,
            peer_timeout=peer_timeout,
            token=token,
            ssl=ssl,
            shared_memory=shared_memory,
        )
        _, listener_type = dialer_and_listener(protocol, settings)
        self._listener = listener_type(
            address, settings, service=STREAM_SERVICE, on_channel=self._add, limit=senders
        )
        self._on_peer_lost, self._peer_timeout = on_peer_lost, settings.peer_timeout
        self._checked_timeout: float | None = None
        self._roster = Roster(senders)
        self._line = self._roster.line
        self._changed = Signal()
        self._callbacks = Tasks()
        self._is_open = self._was_entered = False

    @property
    def address(self) -> str:
        """The address for senders: once open, with the port that was bound."""
        return self._listener.address

    async def __aenter__(self) -> Self:
        if self._was_entered:
            raise NotOpen("a Receiver can be entered once; make a new one")
        await self._listener.open()
        self._is_open = self._was_entered = True
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._is_open = False
        self._changed.notify()
        unread = self._roster.clear()
        (_log.warning if unread else _log.info)("closing", address=self.address, unread=unread)
        try:
            await self._listener.close(error)
            if error is None or isinstance(error, Exception):
                await self._callbacks.wait(self._peer_timeout)
        finally:
            await self._callbacks.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        try:
            return self._line.take() or (await self._until(self._take_one, None))
        except EndOfStream:
            raise StopAsyncIteration from None

    async def wait(self, *, timeout: float | None = None) -> None:
        """Wait until all the senders have connected; with `senders=None`, until one has.

        Cancelling it has no effect.

        Args:
            timeout: how many seconds to wait; None for no limit.

        Raises:
            TimeoutError: they did not come within `timeout` seconds.
        """
        await self._until(lambda: self._roster.all_arrived or None, timeout, "the senders")

    async def recv(self, *, timeout: float | None = None) -> Message:
        """Return the next message, taking senders in turn.

        Cancelling it loses nothing: the message stays queued.

        Args:
            timeout: how many seconds to wait; None for no limit.

        Raises:
            PeerLost: once for each sender that failed, after its messages. Receiving can go on.
            EndOfStream: every expected sender has finished.
            TimeoutError: nothing arrived within `timeout` seconds.
        """
        # A loop passes the same object each time, so its check is paid for once.
        if timeout is not self._checked_timeout:
            check_timeout(timeout)
            self._checked_timeout = timeout
        message = self._line.take()
        if message is None:
            return await self._until(self._take_one, timeout)
        return message

    async def recv_many(self, limit: int, *, timeout: float | None = None) -> list[Message]:
        """Wait for one message as `recv` does, and return up to `limit` that are queued.

        It raises what `recv` does, and only when it has no message to return. Cancelling it loses
        nothing.

        Args:
            limit: the most messages to return.
            timeout: how many seconds to wait for the first; None for no limit.
        """
        limit = check_count("limit", limit, most=LARGEST_LIMIT)
        return await self._until(lambda: self._take_many(limit) or None, timeout)

    async def recv_from(self, name: str, *, timeout: float | None = None) -> Message:
        """Return this sender's next message. Cancelling it loses nothing.

        Args:
            name: the sender's name, as in `Message.sender`.
            timeout: how many seconds to wait; None for no limit.

        Raises:
            PeerLost: once, if this sender failed, after its messages.
            EndOfStream: this sender has finished.
            ValueError: all the senders have come, and none has this name.
            TimeoutError: nothing arrived within `timeout` seconds.
        """
        if not isinstance(name, str):
            raise TypeError(f"a sender's name is a string, such as {str(name)!r}, not {name!r}")

        def take() -> Message | None:
            inbox = self._roster.ready_inbox(name)
            if inbox is None:
                return None
            message = inbox.pop_message()
            self._roster.retire_if_done(inbox)
            return message

        return await self._until(take, timeout, f"a message from {name!r}")

    def stats(self) -> dict[str, PeerStats]:
        """The counters for each sender, by name, including the latest that have left."""
        return self._roster.stats()

    def _take_one(self) -> Message | None:
        messages = self._take_many(1)
        return messages[0] if messages else None

    def _take_many(self, limit: int) -> list[Message]:
        messages = self._line.take_many(limit)
        if not messages:
            self._roster.raise_next_ending()
            messages = self._line.take_many(limit)
        return messages

    async def _until(
        self, take: Callable[[], _T | None], timeout: float | None, awaited: str = "a message"
    ) -> _T:
        """Nothing is awaited after `take` succeeds, which is what makes cancelling safe."""
        timeout = check_timeout(timeout)
        if self._line.due():
            await asyncio.sleep(0)
            self._line.reset()
        self._check_open()
        if (result := take()) is not None:
            return result
        if timeout is None:
            return await self._on_change(take)
        async with time_limit(timeout, lambda: self._describe_wait(awaited)):
            return await self._on_change(take)

    async def _on_change(self, take: Callable[[], _T | None]) -> _T:
        while True:
            await self._changed.wait()
            self._line.reset()
            self._check_open()
            if (result := take()) is not None:
                return result

    def _describe_wait(self, awaited: str) -> str:
        roster = self._roster
        expected = f" of {roster.expected}" if roster.expected else ""
        return (
            f"{self.address} waits for {awaited}; {roster.arrived}{expected} sender(s) have come, "
            f"and {roster.names[:8]} are present"
        )

    def _check_open(self) -> None:
        if not self._is_open:
            raise NotOpen("the Receiver is not open; use it inside `async with`")

    def _add(self, channel: Channel) -> None:
        channel.arrivals, channel.on_ending = self._changed, self._ended
        self._roster.add(channel)
        self._changed.notify()

    def _ended(self, channel: Channel) -> None:
        if not self._is_open:
            return
        self._roster.retire_if_done(channel.inbox)
        if isinstance(channel.inbox.ending, PeerLost) and self._on_peer_lost is not None:
            try:
                outcome = self._on_peer_lost(channel.inbox.ending)
            except Exception:
                _log.exception("on_peer_lost failed", peer=channel.name)
            else:
                if inspect.isawaitable(outcome):
                    self._callbacks.spawn(_finish(outcome))


async def _finish(outcome: Awaitable[object]) -> None:
    await outcome
