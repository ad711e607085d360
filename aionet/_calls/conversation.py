"""A channel on which both sides always read and never wait to send, and the two ways to get one.

So neither side can stall the other. Each protocol bounds what it sends by its own rules, such as
a limit on open calls, and by waiting until the conversation is not `busy`.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Coroutine, Hashable
from copy import copy as copy_of  # a raised error keeps its frames, and those keep the channel
from typing import Any

from aionet._channels.channel import Channel
from aionet._channels.dialer import Dialer
from aionet._channels.listener import Listener
from aionet._errors import Error, ProtocolError
from aionet._log import get_logger
from aionet._session.pacer import Pacer
from aionet._settings import ChannelSettings
from aionet._tasks import Tasks

_log = get_logger(__name__)

_THIS_HOST = {"tcp://localhost", "tcp://127.0.0.1", "tcp://[::1]", "tcp://0.0.0.0", "tcp://[::]"}

_LATE_BYTES = 1 << 16

_hosted: dict["Host", asyncio.AbstractEventLoop] = {}


class Conversation:
    """`protocol` names what is spoken, for errors.

    Attributes:
        tasks: whatever works for this peer. They end with the session.
        message_bytes: the memory of the message that is being handled.
    """

    def __init__(self, channel: Channel, protocol: str) -> None:
        self.channel = channel
        self.tasks = Tasks()
        self.message_bytes = 0
        self._protocol = protocol
        self._reports: dict[Hashable, object] = {}

    @property
    def busy(self) -> bool:
        """Whether the peer has yet to take `queue_bytes` or more."""
        return not self.channel.outbox.has_room(1)

    async def until_idle(self) -> None:
        while self.busy:
            await self.channel.progress.wait()

    def post(self, message: object, *, copy: bool = False) -> None:
        """Queue a message behind all earlier ones. Without `copy`, its arrays are lent for good.

        It does nothing once the stream has ended, which is for `run` to report.

        Raises:
            TypeError, ValueError: the message cannot be sent.
        """
        if self._reports:
            self._post_reports()
        if not self.channel.outbox.gated:
            self.channel.put(message, copy, True)

    def report(self, key: Hashable, message: object) -> None:
        """Post news that outdates the last with this `key`. A busy peer gets only the latest."""
        if self.channel.outbox.has_room(1):
            self._post_report(message)
            return
        if not self._reports:
            self.tasks.spawn(self._report_when_idle())
        self._reports.pop(key, None)
        self._reports[key] = message

    async def run(self, handle: Callable[[Any], object]) -> Error:
        """Pass each message to `handle`, and return the error that stands for the stream's end.

        `handle` raises `ProtocolError` to end the session.
        """
        channel, inbox, pacer = self.channel, self.channel.inbox, Pacer()
        has_failed = False

        def take_some() -> None:
            nonlocal has_failed
            pacer.reset()
            try:
                while inbox.count and not has_failed:
                    held = inbox.held_bytes
                    message = inbox.pop()
                    self.message_bytes = held - inbox.held_bytes
                    handle(message)
                    if inbox.count and pacer.due():
                        channel.arrivals.notify()  # the task goes on, after others have had a turn
                        return
            except Exception as error:
                has_failed = True
                self._abort(error)

        channel.take_messages = take_some
        try:
            while not has_failed and (inbox.count or inbox.ending is None):
                take_some()
                if inbox.count:
                    await asyncio.sleep(0)
                elif inbox.ending is None:
                    await channel.arrivals.wait()
        finally:
            channel.take_messages = None
        assert inbox.ending is not None
        return copy_of(inbox.ending)

    def _abort(self, error: Exception) -> None:
        channel, protocol = self.channel, self._protocol
        if isinstance(error, ProtocolError):
            channel.abort(f"the peer broke the {protocol} protocol: {error}")
        else:
            _log.error("handling a message failed", peer=channel.peer, exc_info=error)
            channel.abort(f"handling a message of the {protocol} protocol failed: {error!r}")

    async def _report_when_idle(self) -> None:
        while self._reports and self.busy:
            await self.channel.progress.wait()
        self._post_reports()

    def _post_reports(self) -> None:
        reports, self._reports = self._reports, {}
        for message in reports.values():
            self._post_report(message)

    def _post_report(self, message: object) -> None:
        try:
            self.post(message)
        except (TypeError, ValueError) as error:
            self.channel.abort(f"a report could not be sent: {error}")


class Host:
    """Listens, and runs `serve` for each peer in a task. `make_way` is as for `Listener`."""

    def __init__(
        self,
        address: str,
        settings: ChannelSettings,
        service: str,
        serve: Callable[[Conversation], Coroutine[Any, Any, object]],
        make_way: Callable[[str, int], bool] | None = None,
    ) -> None:
        self._listener = Listener(
            address, _patient(settings), service=service, on_channel=self._accept, make_way=make_way
        )
        self._protocol = service.partition("/")[0]
        self._serve = serve
        self._tasks = Tasks()

    @property
    def address(self) -> str:
        return self._listener.address

    async def open(self) -> None:
        """Raises OSError if the address cannot be bound."""
        await self._listener.open()
        _hosted[self] = asyncio.get_running_loop()

    async def close(self, error: BaseException | None) -> None:
        """Tell every peer, and stop. Cancelling it leaves nothing open."""
        _hosted.pop(self, None)
        try:
            await self._listener.close(error)
        finally:
            await self._tasks.close()

    def _accept(self, channel: Channel) -> None:
        self._tasks.spawn(self._converse(Conversation(channel, self._protocol)))

    async def _converse(self, conversation: Conversation) -> None:
        try:
            await self._serve(conversation)
        finally:
            await conversation.tasks.close()


def _patient(settings: ChannelSettings) -> ChannelSettings:
    """Here acknowledgements only free memory, so some may be late without making anybody busy."""
    return dataclasses.replace(settings, late_bytes=min(settings.queue_bytes // 4, _LATE_BYTES))


def is_hosted_by_running_loop(address: str) -> bool:
    """Whether this thread's own event loop serves `address`, so that blocking it would hang."""
    running = asyncio._get_running_loop()  # None outside a loop, which is the usual case here
    if running is None or not _hosted:
        return False
    name, _, port = address.rpartition(":")
    bound = [
        host.address.rpartition(":") for host, loop in _hosted.copy().items() if loop is running
    ]
    return any(
        port == own_port and (name == own_name or {name, own_name} <= _THIS_HOST)
        for own_name, _, own_port in bound
    )


class Visit:
    """One session with a `Host`. It has `conversation` once it is open."""

    conversation: Conversation

    def __init__(
        self,
        address: str,
        settings: ChannelSettings,
        service: str,
        name: str | None = None,
        identity: int = 0,
    ) -> None:
        self._dialer = Dialer(
            address, _patient(settings), service=service, name=name, identity=identity
        )
        self._protocol = service.partition("/")[0]
        self._peer_timeout = settings.peer_timeout

    async def open(self) -> Conversation:
        """Connect. It raises what entering a `Sender` does, and then nothing stays open."""
        self.conversation = Conversation(await self._dialer.open(), self._protocol)
        return self.conversation

    async def close(self, error: BaseException | None) -> None:
        """End the session within `peer_timeout`, or abort it, given the error that ends a block.

        Each protocol confirms for itself what matters, so a host that has gone adds nothing.
        """
        try:
            with contextlib.suppress(Error, TimeoutError):
                async with asyncio.timeout(min(self._peer_timeout, 1e9)):
                    await self._dialer.close(error)
        finally:
            await self.conversation.tasks.close()
