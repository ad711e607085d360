"""The connecting side of a channel: first connection, reconnections and the end."""

import asyncio
import contextlib
import random
import secrets
import socket
import ssl

from aionet._channels import sharing
from aionet._channels.channel import Channel
from aionet._channels.states import ChannelEvent
from aionet._errors import Error, ProtocolError, Refused
from aionet._log import get_logger
from aionet._session import handshake
from aionet._settings import ChannelSettings
from aionet._sockets.address import Address, Endpoint
from aionet._sockets.link import Link, close_in_children
from aionet._sockets.tls import TlsLink
from aionet._tasks import PeerDeadline, Tasks

_log = get_logger(__name__)

_FIRST_BACKOFF_SECONDS = 0.005
_LONGEST_BACKOFF_SECONDS = 0.5
# The kernel's own retries of a lost SYN back off too far.
_TCP_CONNECT_SECONDS = 2.5
_REMINDER_SECONDS = 5.0
_FAILING_BLOCK_DRAIN_SECONDS = 0.5


class Dialer:
    """One session with one listener. Another protocol overrides `channel_type` and `greet`."""

    channel_type = Channel
    channel: Channel

    def __init__(
        self,
        address: str,
        settings: ChannelSettings,
        *,
        service: str,
        name: str | None = None,
        identity: int = 0,
    ) -> None:
        self._address = Address.parse(address)
        if not self._address.path and self._address.port == 0:
            raise ValueError(
                f"cannot connect to port 0 in {address!r}; use the listener's .address"
            )
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, such as {str(name)!r}, not {name!r}")
        if name is not None and not handshake.is_valid_name(name):
            raise ValueError(
                f"name must be 1 to {handshake.MAX_NAME_BYTES} bytes of printable text: {name!r}"
            )
        if settings.ssl is not None and settings.ssl.protocol == ssl.PROTOCOL_TLS_SERVER:
            raise ValueError(
                "ssl= is a server's context; connect with ssl.create_default_context()"
            )
        self._settings, self._service, self._name = settings, service, name or ""
        self._identity = identity
        self._session = secrets.token_hex(16)
        self._attempts = 0
        self._has_connected = False
        self._problem = "no answer"
        self._refusal: Error | None = None
        self._jitter = random.Random()
        self._tasks = Tasks()

    async def open(self) -> Channel:
        """Connect. If that fails or is cancelled, nothing stays open.

        Raises:
            TimeoutError: nobody answered within `connect_timeout`.
            Refused: the listener will not take this connection.
        """
        self.channel = self.channel_type(self._name, str(self._address), self._settings)
        connecting = self._tasks.spawn(self._keep_connected())
        connecting.add_done_callback(lambda _: self.channel.progress.notify())
        deadline = PeerDeadline(self._settings.connect_timeout, connecting.cancel)
        try:
            while not (self._has_connected or connecting.done()):
                await self.channel.progress.wait()
            if not self._has_connected:
                raise self._failure_to_connect(connecting)
        except BaseException as error:
            await self.close(error)
            raise
        finally:
            deadline.cancel()
        return self.channel

    async def close(self, error: BaseException | None = None) -> None:
        """End the stream; or, given the error that ended the block, abort it.

        Cancelling it aborts the stream. Either way the socket is closed. After a failed `open`,
        it has nothing left to do.

        Raises:
            PeerLost: without `error`, if the peer did not confirm everything.
        """
        try:
            if error is None:
                await self.channel.end()
            elif isinstance(error, Exception) and self.channel.connected:
                with contextlib.suppress(TimeoutError, Error):
                    async with asyncio.timeout(_FAILING_BLOCK_DRAIN_SECONDS):
                        await self.channel.flush()
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            if error is not None:
                self._abort(error)
            await self._tasks.close()

    def _abort(self, error: BaseException) -> None:
        if self.channel.unconfirmed and not self.channel.closed:
            _log.warning("aborted", peer=self.channel.peer, unconfirmed=self.channel.unconfirmed)
        self.channel.leave(error)

    def _failure_to_connect(self, connecting: asyncio.Task[None]) -> BaseException:
        if connecting.cancelled():
            return TimeoutError(
                f"could not connect to {self._address} within "
                f"{self._settings.connect_timeout:g} s: {self._problem}"
            )
        return connecting.exception() or Refused(f"{self._address} refused: {self._refusal}")

    async def _keep_connected(self) -> None:
        channel = self.channel
        while not channel.closed:
            if channel.connected:
                await channel.moved.wait()
                continue
            try:
                await self._connect_with_retries()
            except (Refused, ProtocolError) as refusal:
                self._refusal = refusal
                if self._has_connected:
                    channel.abort(f"reconnecting was refused: {refusal}")
                return

    async def _connect_with_retries(self) -> None:
        loop = asyncio.get_running_loop()
        backoff, next_reminder = _FIRST_BACKOFF_SECONDS, loop.time()
        while not self.channel.closed:
            try:
                await self._connect()
            except OSError as error:
                self._problem = _explain(error, self._address)
            else:
                return
            if loop.time() >= next_reminder:
                _log.info("waiting to connect", peer=str(self._address), cause=self._problem)
                next_reminder = loop.time() + _REMINDER_SECONDS
            await asyncio.sleep(backoff * self._jitter.uniform(0.5, 1))
            backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)

    async def _connect(self) -> None:
        *others, last = await self._address.resolve()
        link = None
        for endpoint in others:
            with contextlib.suppress(OSError):
                link = await self._open_link(endpoint)
                break
        link = link or await self._open_link(last)
        self._problem = "it accepted the connection, but has not answered the handshake"
        self.channel.handle(ChannelEvent.DIALLED)
        try:
            await link.secure()
            await self.greet(link)
        except BaseException:
            self.channel.handle(ChannelEvent.GREETING_FAILED)
            link.close()
            raise
        self._has_connected = True

    async def _open_link(self, endpoint: Endpoint) -> Link:
        family, where = endpoint
        sock = close_in_children(socket.socket(family))
        try:
            sock.setblocking(False)
            async with asyncio.timeout(_TCP_CONNECT_SECONDS):
                await asyncio.get_running_loop().sock_connect(sock, where)
            # Dialling a free local port again and again ends in a socket connected to itself.
            if sock.getsockname() == sock.getpeername():
                raise ConnectionRefusedError("nothing listens there")
            if self._settings.ssl is None:
                return Link(sock, self._settings.peer_timeout)
            host = self._address.host or "localhost"
            return TlsLink(sock, self._settings.peer_timeout, self._settings.ssl, host)
        except BaseException:
            sock.close()
            raise

    async def greet(self, link: Link) -> None:
        """Shake hands, and attach the link to the channel."""
        channel = self.channel
        with sharing.asking(channel, link) as mailbox:
            answer = await self._shake_hands(link, "" if mailbox is None else mailbox.ticket)
            if channel.closed:
                raise ConnectionError("the session ended meanwhile")
            if mailbox is not None and answer.shared_memory:
                sharing.accept(channel, mailbox)
        channel.name, channel.identity = handshake.printable(answer.name), answer.identity
        channel.outbox.max_message_bytes = min(
            answer.max_message_bytes, self._settings.max_message_bytes
        )
        channel.late_bytes = answer.late_bytes
        channel.attach(link, answer.received)

    async def _shake_hands(self, link: Link, mailbox: str) -> handshake.Welcome:
        self._attempts += 1
        hello = handshake.Hello(
            service=self._service,
            session=self._session,
            attempt=self._attempts,
            resume=self._has_connected,
            received=self.channel.parser.received,
            max_message_bytes=self._settings.max_message_bytes,
            name=self._name,
            token=self._settings.token or "",
            identity=self._identity,
            mailbox=mailbox,
            late_bytes=self._settings.late_bytes,
        )
        await link.write_all(handshake.encode(hello))
        size = handshake.greeting_size(await link.read_exactly(handshake.SIZE.size))
        answer = handshake.decode_answer(await link.read_exactly(size))
        if isinstance(answer, handshake.Refusal):
            raise (ConnectionError if answer.retry else Refused)(handshake.printable(answer.reason))
        return answer


def _explain(error: OSError, address: Address) -> str:
    if isinstance(error, socket.gaierror):
        return f"the host name cannot be looked up ({error.strerror}); check its spelling"
    if not isinstance(error, ConnectionRefusedError | FileNotFoundError):
        return str(error) or "no answer"
    if address.path:
        return "nothing listens there; check the path, and that the server is running"
    return (
        "connection refused; check the port, and that the server is running. "
        "One on another host must listen on 0.0.0.0, not on 127.0.0.1"
    )
