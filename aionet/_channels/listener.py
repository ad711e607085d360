"""The listening side of channels: handshakes, sessions and names."""

import asyncio
import contextlib
import itertools
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass

from aionet._channels import sharing
from aionet._channels.channel import Channel
from aionet._checks import LARGEST_LIMIT
from aionet._errors import ProtocolError, Refused
from aionet._log import get_logger
from aionet._session import handshake
from aionet._settings import ChannelSettings
from aionet._sockets.acceptor import Acceptor
from aionet._sockets.address import Address
from aionet._sockets.link import Link
from aionet._sockets.tls import TlsLink
from aionet._tasks import PeerDeadline, Signal, Tasks

_log = get_logger(__name__)

_HANDSHAKE_SECONDS = 10.0
_MAX_HANDSHAKES = 1024
_NAME_RETRIES = 6  # about a quarter of a second of a dialer's back-off


class _TryAgain(Refused):
    """A refusal whose cause will pass."""


class _Forgotten(Refused):
    """A refusal to resume a session that is not known."""


@dataclass
class _Admission:
    channel: Channel
    # Of the newest connection.
    attempt: int = 0


class Listener:
    """Calls `on_channel` once for each new session, and admits at most `limit` of them.

    With `make_way`, it accepts identities. That is given each newcomer's name and identity, may end
    the sessions that are in its way, and returns False if it has to try again.

    Another protocol overrides `channel_type`, `admit` and `refuse`.
    """

    channel_type = Channel

    def __init__(
        self,
        address: str,
        settings: ChannelSettings,
        *,
        service: str,
        on_channel: Callable[[Channel], object],
        limit: int | None = None,
        make_way: Callable[[str, int], bool] | None = None,
    ) -> None:
        if settings.ssl is not None and settings.ssl.protocol == ssl.PROTOCOL_TLS_CLIENT:
            raise ValueError(
                "ssl= is a client's context; listen with "
                "ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) and load_cert_chain"
            )
        self._acceptor = Acceptor(Address.parse(address), self._on_connection)
        self._settings, self._service = settings, service
        self._on_channel, self._limit, self._make_way = on_channel, limit, make_way
        self._sessions: dict[str, _Admission] = {}
        self._names: dict[str, Channel] = {}
        self._numbers = map(str, itertools.count())
        self._admitted = 0
        self._closing = False
        self._session_closed = Signal()
        self._handshakes: dict[Link, asyncio.Task[None]] = {}
        self._tasks = Tasks()

    @property
    def address(self) -> str:
        return str(self._acceptor.address)

    async def open(self) -> None:
        """Raises OSError if the address cannot be bound."""
        await self._acceptor.open()
        _log.info("listening", address=self.address)
        if self._settings.token is None and not self._acceptor.is_local:
            _log.warning(
                "listening beyond loopback without a token: anybody who reaches it may connect",
                address=self.address,
            )

    async def close(self, error: BaseException | None = None) -> None:
        """Tell every peer, and stop. Cancelling it cuts only the lingering short."""
        self._closing = True
        deadline = PeerDeadline(self._settings.peer_timeout, lambda: self._close_sessions(error))
        try:
            self._close_sessions(error, spare_ended=error is None)
            # Those that are left may not know yet that their last message arrived.
            while self._sessions:
                await self._session_closed.wait()
        finally:
            deadline.cancel()
            self._acceptor.close()
            self._close_sessions(error)
            await self._tasks.close()

    def _close_sessions(self, error: BaseException | None, *, spare_ended: bool = False) -> None:
        for session in list(self._sessions.values()):
            if spare_ended and session.channel.parser.ended:
                continue
            if error is None:
                session.channel.close(handshake.Kind.CLOSE, "it has closed")
            else:
                session.channel.leave(error)

    def _on_connection(self, sock: socket.socket, origin: str) -> None:
        if len(self._handshakes) >= _MAX_HANDSHAKES:
            # The oldest goes, so that silent connections cannot lock the others out.
            self._handshakes.pop(next(iter(self._handshakes))).cancel()
        timeout, context = self._settings.peer_timeout, self._settings.ssl
        link = Link(sock, timeout) if context is None else TlsLink(sock, timeout, context, None)
        task = self._handshakes[link] = self._tasks.spawn(self._greet(link, origin))
        seconds = min(timeout, _HANDSHAKE_SECONDS)

        def expired() -> None:
            _log.warning("refused", peer=origin, cause=f"no handshake within {seconds:g} s")
            task.cancel()

        # A callback, because a task that is cancelled before it starts runs no `finally`.
        def finished(_: object) -> None:
            deadline.cancel()
            self._handshakes.pop(link, None)
            if not link.is_attached:
                link.close()

        deadline = PeerDeadline(seconds, expired)
        task.add_done_callback(finished)

    async def _greet(self, link: Link, origin: str) -> None:
        try:
            await link.secure()
            await self.admit(link, origin)
        except (Refused, ProtocolError) as error:
            retry = isinstance(error, _TryAgain)
            # A client with an identity goes on in a new session.
            is_routine = retry or (isinstance(error, _Forgotten) and self._make_way is not None)
            (_log.info if is_routine else _log.warning)("refused", peer=origin, cause=str(error))
            await self.refuse(link, handshake.Refusal(reason=str(error), retry=retry))
        except OSError as error:
            _log.debug("handshake broke off", peer=origin, cause=str(error))

    async def refuse(self, link: Link, refusal: handshake.Refusal) -> None:
        with contextlib.suppress(OSError):
            await link.write_all(handshake.encode(refusal))

    async def admit(self, link: Link, origin: str) -> None:
        """Shake hands, and attach the link to its channel."""
        size = handshake.greeting_size(await link.read_exactly(handshake.SIZE.size))
        hello = handshake.decode_hello(await link.read_exactly(size))
        handshake.check_hello(hello, self._service, self._settings.token)
        if link.has_hung_up():
            # It gave up while our loop was busy, and must not take a sender's place.
            raise ConnectionError("the connection closed during the handshake")
        if (session := self._sessions.get(hello.session)) is None:
            self._check_newcomer(hello)
            session = self.add_session(hello.session, origin, hello.name, hello.max_message_bytes)
            session.channel.identity = 0 if self._make_way is None else hello.identity
        if hello.attempt < session.attempt:
            raise _TryAgain("a newer connection of this session came first")
        session.attempt, session.channel.late_bytes = hello.attempt, hello.late_bytes
        welcome = handshake.Welcome(
            name=session.channel.name,
            received=session.channel.parser.received,
            max_message_bytes=self._settings.max_message_bytes,
            identity=session.channel.identity,
            shared_memory=sharing.grant(session.channel, link, hello.mailbox),
            late_bytes=self._settings.late_bytes,
        )
        session.channel.attach(link, hello.received, handshake.encode(welcome))

    def _check_newcomer(self, hello: handshake.Hello) -> None:
        if hello.resume or hello.received:
            raise _Forgotten("it does not know this session: it was restarted, or gave up waiting")
        if self._make_way is not None and not self._make_way(hello.name, hello.identity):
            raise _TryAgain(f"the name {hello.name!r} is kept for a peer that may yet reconnect")
        holder = self._names.get(hello.name)
        if holder is not None and not holder.parser.ended:
            if holder.connected:
                # The holder may have just left, with its last frames still unread here.
                refusal = _TryAgain if hello.attempt <= _NAME_RETRIES else Refused
                raise refusal(f"the name {hello.name!r} is in use; give each sender its own name=")
            raise _TryAgain(f"the name {hello.name!r} is kept for a peer that may yet reconnect")

    def add_session(
        self, key: str, origin: str, name: str = "", peer_limit: int = LARGEST_LIMIT
    ) -> _Admission:
        """Start the session `key`, with a peer that takes messages of up to `peer_limit` bytes.

        Raises:
            Refused: there is no place for it.
        """
        if self._closing:
            raise _TryAgain("it is closing")
        if self._admitted == self._limit:
            raise Refused(f"its {self._limit} sender(s) have come already; raise senders= there")

        def forget(channel: Channel) -> None:
            del self._sessions[key]
            if self._names.get(channel.name) is channel:
                del self._names[channel.name]
            self._session_closed.notify()

        name = name or next(number for number in self._numbers if number not in self._names)
        channel = self._names[name] = self.channel_type(name, name, self._settings)
        channel.outbox.max_message_bytes = min(peer_limit, self._settings.max_message_bytes)
        channel.on_closed = forget
        session = self._sessions[key] = _Admission(channel)
        self._admitted += 1
        _log.info("connected", peer=name, origin=origin)
        self._on_channel(channel)
        return session
