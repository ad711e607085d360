"""`Sender`: streams messages to one receiver or several."""

import asyncio
from collections.abc import Hashable, Mapping
from ssl import SSLContext
from types import TracebackType
from typing import Any, Literal, Self

from aionet import _settings
from aionet._channels.channel import Channel, PeerStats
from aionet._checks import check_timeout
from aionet._errors import NotOpen
from aionet._protocols import STREAM_SERVICE, dialer_and_listener
from aionet._session.outbox import WAIT, WRITE
from aionet._tasks import time_limit, together


class Sender:
    """Sends messages, each of which arrives once and in order. Use it with `async with`.

    Entering connects to every receiver. It raises `Refused` for a wrong token, name, version or
    certificate, and `TimeoutError` after `connect_timeout`; nothing stays open then.

    A normal exit drains the queues, ends each stream and waits for the acknowledgement; it raises
    `PeerLost` if that does not come. An exit with an exception, or a cancelled one, shows as
    `PeerLost` at the receivers. It belongs to one event loop and one process, so a forked child
    must make its own.

    Args:
        address: `tcp://host:port`, `tcp://[::1]:port` or `unix://path`. For several receivers, a
            mapping of your own keys to addresses.
        name: what receivers call this sender. By default they number their senders. No two live
            senders may share a name.
        queue_bytes: the bound on unacknowledged bytes, for each receiver. A larger message passes
            alone.
        max_message_bytes: the largest message. A receiver's own limit applies too.
        connect_timeout: how many seconds to keep trying the first connection, or `math.inf`.
        peer_timeout: how many seconds to keep trying after a connection broke, or `math.inf`.
        token: the secret that the receivers expect.
        ssl: a client's TLS context.
        shared_memory: whether large arrays may pass through shared memory, on one host without TLS.
        protocol: "dgl" speaks DGL's bare frames, and carries `aionet.dgl.RPCMessage`.

    Raises:
        TypeError, ValueError: an argument is of the wrong type, or out of range.

    Example::

        import aionet

        async with aionet.Receiver("tcp://127.0.0.1:0", senders=1) as receiver:
            async with aionet.Sender(receiver.address, name="actor") as sender:
                await sender.send({"reward": 1.0})
            assert (await receiver.recv()).data == {"reward": 1.0}
    """

    def __init__(
        self,
        address: str | Mapping[Any, str],
        *,
        name: str | None = None,
        queue_bytes: int = _settings.QUEUE_BYTES,
        max_message_bytes: int = _settings.MAX_MESSAGE_BYTES,
        connect_timeout: float = _settings.CONNECT_TIMEOUT,
        peer_timeout: float = _settings.PEER_TIMEOUT,
        token: str | None = None,
        ssl: SSLContext | None = None,
        shared_memory: bool = True,
        protocol: Literal["aionet", "dgl"] = "aionet",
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
        dialer_type, _ = dialer_and_listener(protocol, settings)
        addresses = address if isinstance(address, Mapping) else {0: address}
        if not addresses:
            raise ValueError("no receivers were given; pass an address, or {key: address, ...}")
        self._dialers = {
            key: dialer_type(each, settings, service=STREAM_SERVICE, name=name)
            for key, each in addresses.items()
        }
        self._channels: dict[Hashable, Channel] = {}
        self._only: Channel | None = None
        self._was_entered = False

    async def __aenter__(self) -> Self:
        if self._was_entered:
            raise NotOpen("a Sender can be entered once; make a new one")
        self._was_entered = True
        dialers = self._dialers.values()
        try:
            await together((dialer.open() for dialer in dialers), until=asyncio.FIRST_EXCEPTION)
        except BaseException as error:
            await together(dialer.close(error) for dialer in dialers)
            raise
        self._channels = {key: dialer.channel for key, dialer in self._dialers.items()}
        if len(self._channels) == 1:
            [self._only] = self._channels.values()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await together(dialer.close(error) for dialer in self._dialers.values())

    async def send(self, data: object, *, to: Hashable = None, copy: bool = True) -> None:
        """Queue `data` for one receiver, waiting while that receiver's queue is full.

        Cancelled, it has sent nothing.

        Args:
            data: bytes, a string, a number, None, an array or a CPU tensor; or dicts, lists and
                tuples of those.
            to: among several receivers, the key of the one that gets it.
            copy: if false, large arrays are lent and not copied, so leave them unchanged until
                `flush` returns. Otherwise you may change `data` as soon as this returns.

        Raises:
            TypeError, ValueError: `data` cannot be sent, or `to` names no receiver. The stream
                stays usable.
            PeerLost: that receiver is gone.
        """
        channel = self._only
        if channel is None or to is not None:
            channel = self._channel(to)
        # Not a call of the channel, because a second coroutine would halve the message rate.
        verdict = channel.outbox.offer(data, copy)
        if verdict:
            if verdict == WRITE:
                channel.write()
            elif verdict == WAIT:
                await channel.send_in_turn(data, copy)

    async def broadcast(self, data: object, *, copy: bool = True) -> None:
        """Queue `data` for every receiver, once all their queues have room.

        If it is cancelled or raises, nobody gets the message.

        Args:
            data, copy: as for `send`.

        Raises:
            TypeError, ValueError: `data` cannot be sent. The streams stay usable.
            PeerLost: a receiver is gone. It is then left out while any other remains.
        """
        channels = self._remaining()
        pending, size = channels, 0
        while pending:
            for channel in channels:
                channel.check_open()
            for channel in pending:
                async with channel.turn_to_send():
                    await channel.wait_for_room(size)
            # Measured after every wait, since another task may have changed `data`.
            size = max(channel.outbox.measure(data) for channel in channels)
            pending = [each for each in channels if each.closed or not each.outbox.has_room(size)]
        for channel in channels:
            channel.put(data, copy)

    async def flush(self, *, timeout: float | None = None) -> None:
        """Wait until everything sent so far is in the receivers' queues.

        Cancelling it, or a time-out, takes nothing back: the messages stay queued.

        Args:
            timeout: how many seconds to wait; None for no limit.

        Raises:
            TimeoutError: a receiver did not confirm within `timeout` seconds.
            PeerLost: a receiver is gone. It is then left out while any other remains.
        """
        timeout = check_timeout(timeout)
        channels = self._remaining()

        def awaited() -> str:
            return "flush waits for " + ", ".join(
                f"{each.peer} to confirm {each.unconfirmed} message(s) "
                + ("(it is busy, or its queue is full)" if each.connected else "(reconnecting)")
                for each in channels
                if each.unconfirmed
            )

        async with time_limit(timeout, awaited):
            for channel in channels:
                await channel.flush()

    def stats(self) -> dict[Hashable, PeerStats]:
        """The counters for each receiver, by its key; a single address has the key 0."""
        return {key: channel.stats() for key, channel in self._channels.items()}

    def _remaining(self) -> list[Channel]:
        self._check_entered()
        channels = list(self._channels.values())
        return [channel for channel in channels if not channel.failure_reported] or channels

    def _channel(self, to: Hashable) -> Channel:
        self._check_entered()
        if to not in self._channels:
            raise ValueError(f"to={to!r} names no receiver; pass one of {list(self._channels)}")
        return self._channels[to]

    def _check_entered(self) -> None:
        if not self._channels:
            raise NotOpen("the Sender is not open; use it inside `async with`")
