"""A duplex stream of messages, each delivered once and in order, across connections."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from copy import copy as copy_of  # a raised error keeps its frames, and those keep the channel
from typing import Any

from aionet._errors import EndOfStream, Error, NotOpen, PeerLost, ProtocolError
from aionet._log import get_logger
from aionet._session.handshake import Kind, control_frame, printable
from aionet._session.inbox import Inbox
from aionet._session.outbox import WAIT, WRITE, Outbox
from aionet._session.pacer import Pacer
from aionet._session.reader import Reader
from aionet._settings import ChannelSettings
from aionet._sockets.link import Link
from aionet._sockets.pump import Pump
from aionet._stats import PeerStats
from aionet._tasks import PeerDeadline, Signal

_log = get_logger(__name__)

_BUSY_PEER_RECHECK_SECONDS = 0.5


class Channel:
    """One session. Its owner, a dialer or a listener, supplies the connections.

    Attributes:
        name: the name of the side that dialled.
        peer: the other side: an address, or a sender's name.
        arrivals: notified when the inbox gains a message or its ending.
        progress: notified on acknowledgements, and when the connection or the session changes.
        peer_is_busy: the peer's kernel took a new connection, so the peer lives.
    """

    def __init__(self, name: str, peer: str, settings: ChannelSettings) -> None:
        self.name, self.peer = name, peer
        self.inbox = Inbox(name, settings.queue_bytes)
        self.outbox = Outbox(settings.queue_bytes, settings.max_message_bytes)
        self.reader = self._make_reader(settings)
        self.arrivals, self.progress = Signal(), Signal()
        self.on_ending: Callable[[Channel], None] | None = None
        self.on_closed: Callable[[Channel], None] | None = None
        self.failure: PeerLost | None = None
        self.failure_reported = False
        self.closed = False
        self.peer_is_busy = False
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._pump: Pump | None = None
        self._deadline: PeerDeadline | None = None
        self._connections = 0
        self._end_queued = False
        self._peer_closed_cleanly = False
        self._send_order = asyncio.Lock()
        self._waiting_sends = 0
        self._recv_pacer = Pacer()

    @property
    def connected(self) -> bool:
        return self._pump is not None

    @property
    def messages_sent(self) -> int:
        return self.outbox.queued - self._end_queued

    @property
    def unconfirmed(self) -> int:
        return max(self.messages_sent - self.outbox.acknowledged, 0)

    def stats(self) -> PeerStats:
        return PeerStats(
            connected=self.connected,
            reconnects=max(self._connections - 1, 0),
            messages_sent=self.messages_sent,
            bytes_sent=self.outbox.queued_bytes,
            messages_received=self.reader.received - self.reader.ended,
            bytes_received=self.reader.received_bytes,
            queued_messages=self.unconfirmed + self.inbox.count,
            queued_bytes=self.outbox.held_bytes + self.inbox.held_bytes,
        )

    # Sending

    def try_send(self, data: object, copy: bool = True) -> bool:
        """Queue the message if that needs no wait."""
        self.check_open()
        return not self._waiting_sends and self.put(data, copy)

    async def send(self, data: object, copy: bool = True) -> None:
        """Queue the message, waiting for room. Cancelled, it has queued nothing."""
        verdict = self.outbox.offer(data, copy)
        if verdict == WRITE:
            self.write()
        elif verdict == WAIT:
            await self.send_in_turn(data, copy)

    async def send_in_turn(self, data: object, copy: bool) -> None:
        async with self.turn_to_send():
            while not self.put(data, copy):
                await self.wait_for_room(self.outbox.wanted)

    @asynccontextmanager
    async def turn_to_send(self) -> AsyncIterator[None]:
        """Keeps sends in the order of their calls, while one of them has to wait."""
        self._waiting_sends += 1
        self.outbox.gated = True
        try:
            async with self._send_order:
                if self.outbox.due():
                    await asyncio.sleep(0)
                    self.outbox.reset()
                self.check_open()
                yield
        finally:
            self._waiting_sends -= 1
            self.outbox.gated = self._waiting_sends > 0 or self.closed or self._end_queued

    async def wait_for_room(self, size: int) -> None:
        while not self.outbox.has_room(size):
            await self.progress.wait()
            self.outbox.reset()
        self.check_open()

    def put(self, data: object, copy: bool, overfill: bool = False) -> bool:
        if not self.outbox.put(data, copy, overfill):
            return False
        if self.outbox.should_write():
            self.write()
        return True

    def write(self) -> None:
        """Write now. What is sent during the rest of this loop turn may wait for the next."""
        if self._pump is not None:
            self._pump.write()
        if not self.outbox.in_burst:
            self.outbox.in_burst = True
            self._loop.call_soon(self._end_burst)

    async def flush(self) -> None:
        """Wait until the peer holds all that was queued. Cancelling it changes nothing."""
        target = self.outbox.queued
        self._write_now()
        while self.outbox.acknowledged < target:
            self._check_not_closed()
            await self.progress.wait()

    async def end(self) -> None:
        """Drain, end the stream and close. A loss that was raised before is not raised again."""
        was_reported = self.failure_reported
        try:
            async with self.turn_to_send():
                self.outbox.put_end()
                self._end_queued = True
            await self.flush()
        except PeerLost as loss:
            if not was_reported and (loss.unconfirmed or not self._peer_closed_cleanly):
                raise
        self.close(Kind.BYE)

    def check_open(self) -> None:
        self._check_not_closed()
        if self._end_queued:
            raise NotOpen(f"the stream to {self.peer} has ended; send inside the `async with`")

    def _check_not_closed(self) -> None:
        if self.failure is not None:
            self.failure_reported = True
            raise copy_of(self.failure)
        if self.closed:
            raise NotOpen(f"the stream to {self.peer} is closed; use it inside the `async with`")

    def _end_burst(self) -> None:
        self.outbox.in_burst = False
        if self.outbox.written < self.outbox.queued:
            self._write_now()

    def _write_now(self) -> None:
        if self._pump is not None:
            self._pump.write()

    # Receiving

    async def recv(self) -> Any:
        """Return the next message. Cancelling it loses nothing.

        Raises:
            EndOfStream, PeerLost: the stream is over, and all its messages were returned.
        """
        if self._recv_pacer.due():
            await asyncio.sleep(0)
            self._recv_pacer.reset()
        while not self.inbox.count:
            if self.inbox.ending is not None:
                raise copy_of(self.inbox.ending)
            await self.arrivals.wait()
            self._recv_pacer.reset()
        return self.inbox.pop()

    def _make_reader(self, settings: ChannelSettings) -> Reader:
        return Reader(self.inbox, settings.max_message_bytes)

    def _on_input(self) -> None:
        reader, outbox = self.reader, self.outbox
        if reader.acknowledged > outbox.acknowledged:
            outbox.acknowledge(reader.acknowledged)
            self.progress.notify()
        if reader.received != outbox.received:
            # At once: whoever gets the message may then compute for long without yielding.
            outbox.received = reader.received
            self._write_now()
            self.arrivals.notify()
            if reader.ended:
                self._on_end_of_stream()

    def _on_end_of_stream(self) -> None:
        self._finish_inbox(EndOfStream(f"{self.peer} has ended its stream"))

    def _on_output(self) -> None:
        """Some of the outbox may have reached the kernel."""

    def _on_control(self, frame: bytes) -> None:
        self._on_input()
        if frame[0] == Kind.BYE and self.reader.ended:
            self._lose("it has ended its stream")
        elif frame[0] in (Kind.CLOSE, Kind.ABORT):
            self._peer_closed_cleanly = frame[0] == Kind.CLOSE
            self._lose(printable(frame[1:].decode(errors="replace")))
        else:
            raise ProtocolError(f"a frame of kind {frame[0]} is not expected here")

    def _finish_inbox(self, ending: Error) -> None:
        if self.inbox.ending is None:
            self.inbox.finish(ending)
            self.arrivals.notify()
            if self.on_ending is not None:
                self.on_ending(self)

    # Connections

    def attach(self, link: Link, peer_received: int, greeting: bytes = b"") -> None:
        """Go on over a new connection, from the first message that the peer lacks.

        Raises:
            ProtocolError: the peer's count is impossible. The link is then the caller's to close.
        """
        self.outbox.rewind(peer_received)
        self._detach()
        self._connections += 1
        if self._connections > 1:
            _log.info("reconnected", peer=self.peer, resending=self.unconfirmed)
        self._pump = Pump(
            link,
            self.outbox,
            self.reader,
            self.inbox,
            on_input=self._on_input,
            on_control=self._on_control,
            on_output=self._on_output,
            on_break=self._on_break,
            on_violation=self._on_violation,
        )
        self.outbox.put_control(greeting)
        self._pump.write()
        self.progress.notify()

    def abort(self, reason: str) -> None:
        """End the session now, and tell the peer why if the connection allows."""
        self._lose(reason, farewell=control_frame(Kind.ABORT, reason))

    def close(self, kind: Kind, reason: str = "") -> None:
        """End the session because this side's own block is over."""
        self._shut(NotOpen(f"the stream from {self.peer} is closed"), control_frame(kind, reason))

    def leave(self, error: BaseException) -> None:
        """End the session because `error` ended this side's own block."""
        if isinstance(error, asyncio.CancelledError | KeyboardInterrupt):
            self.close(Kind.ABORT, "it was stopped")
        else:
            # The type alone: an exception's text may hold secrets.
            self.close(Kind.ABORT, f"it failed with {type(error).__name__}")

    def _on_break(self, problem: str) -> None:
        self._detach()
        _log.info("connection broke", peer=self.peer, cause=problem)
        self._wait_for_return(self._settings.peer_timeout, problem)
        self.progress.notify()

    def _wait_for_return(self, seconds: float, problem: str) -> None:
        def expired() -> None:
            if self.peer_is_busy:
                self._wait_for_return(_BUSY_PEER_RECHECK_SECONDS, problem)
            else:
                timeout = self._settings.peer_timeout
                self._lose(f"{problem}, and it did not come back within {timeout:g} s")

        self._deadline = PeerDeadline(seconds, expired)

    def _on_violation(self, problem: str) -> None:
        self.outbox.received = self.reader.received
        self.abort(f"the protocol was broken: {problem}")

    def _lose(self, cause: str, farewell: bytes = b"") -> None:
        if self.closed:
            return
        count = self.unconfirmed
        tail = f"; {count} unconfirmed message(s) may not have arrived" if count else ""
        self.failure = PeerLost(f"lost {self.peer}: {cause}{tail}", self.peer, count)
        if not self.reader.ended and (count or not self._peer_closed_cleanly):
            _log.warning("peer lost", peer=self.peer, cause=cause, unconfirmed=count)
        self._shut(self.failure, farewell)

    def _shut(self, ending: Error, farewell: bytes) -> None:
        if self.closed:
            return
        self.closed = True
        try:
            if farewell:
                # Messages first: a control frame would overtake them.
                self._write_now()
                self.outbox.put_control(farewell)
                self._write_now()
        finally:
            self._detach()
            self.outbox.discard()
            self.progress.notify()
            self._finish_inbox(ending)
            if self.on_closed is not None:
                self.on_closed(self)
            # Without cycles, a departed peer's buffers do not wait for the garbage collector.
            self.on_ending = self.on_closed = None

    def _detach(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        if self._pump is not None:
            self._pump.close()
        self._pump = self._deadline = None
        self.reader.restart()
