"""A duplex stream of messages, each delivered once and in order, across connections."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from copy import copy as copy_of  # a raised error keeps its frames, and those keep the channel
from dataclasses import dataclass

from aionet._channels.states import LIVE, REPORTED, TRANSITIONS, ChannelEvent, ChannelState
from aionet._codec.segment import Segment
from aionet._errors import EndOfStream, Error, NotOpen, PeerLost, ProtocolError
from aionet._log import get_logger
from aionet._session.handshake import Kind, control_frame, printable
from aionet._session.inbox import Inbox
from aionet._session.outbox import Outbox
from aionet._session.parser import FrameParser
from aionet._settings import ChannelSettings
from aionet._sockets.link import Link
from aionet._sockets.pump import Pump
from aionet._tasks import PeerDeadline, Signal

_log = get_logger(__name__)

_BUSY_PEER_RECHECK_SECONDS = 0.5
_TRIM_SECONDS = 2.0
_LATE_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class PeerStats:
    """One peer's counters, as they were when `stats()` was called.

    Bytes include framing, and a message that was sent again after a cut counts once.

    Attributes:
        connected: whether a connection is up.
        reconnects: how many connections followed the first.
        messages_sent, bytes_sent: what `send` and `broadcast` have queued. 0 in a receiver.
        messages_received, bytes_received: what has arrived whole, read or not. 0 in a sender.
        queued_messages, queued_bytes: in a sender, what is not yet acknowledged; in a receiver,
            what is not yet read.
        shared_memory: whether large arrays pass through shared memory, and not the socket.
    """

    connected: bool
    reconnects: int
    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int
    queued_messages: int
    queued_bytes: int
    shared_memory: bool = False


class Channel:
    """One session. Its owner, a dialer or a listener, supplies the connections.

    Another protocol overrides `parser_type`, `on_input`, `on_output`, `on_break` and
    `say_farewell`.

    Attributes:
        name: the name of the side that dialled.
        identity: what that side goes by in all its sessions, if both agreed on that; or else 0.
        broken_at: since when, by the loop's clock, the connection has been broken, if it is.
        late_bytes: how much of what it sends the peer allows to be acknowledged late.
        peer: the other side: an address, or a sender's name.
        arrivals: notified when the inbox gains a message or its ending.
        take_messages: if set, it gets the first look at new messages, a loop turn before any task.
        moved: notified when the state changes.
        progress: notified on acknowledgements, and when the connection or the session changes.
        state: changed only by `handle`.
        failure: how the peer went, once it has.
    """

    parser_type = FrameParser
    # Called after each write, with whether the kernel has all that the outbox gave.
    on_output: Callable[[bool], None] | None = None

    def __init__(self, name: str, peer: str, settings: ChannelSettings) -> None:
        self.name, self.peer = name, peer
        self.identity = 0
        self.broken_at: float | None = None
        self.inbox = Inbox(name, settings.queue_bytes)
        self.outbox = Outbox(settings.queue_bytes, settings.max_message_bytes)
        self.parser = self.parser_type(self.inbox, settings.max_message_bytes)
        self.arrivals, self.moved, self.progress = Signal(), Signal(), Signal()
        self.take_messages: Callable[[], None] | None = None
        self.on_ending: Callable[[Channel], None] | None = None
        self.on_closed: Callable[[Channel], None] | None = None
        self.failure: PeerLost | None = None
        self.state = ChannelState.DISCONNECTED
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._pump: Pump | None = None
        self._deadline: PeerDeadline | None = None
        self.may_share = settings.shared_memory and settings.ssl is None
        self._has_shared = False
        self.late_bytes = self._bytes_acknowledged = 0
        self._late_acknowledgement: asyncio.TimerHandle | None = None
        self._trimming: asyncio.TimerHandle | None = None
        self._connections = 0
        self._send_order = asyncio.Lock()
        self._waiting_sends = 0

    def handle(self, event: ChannelEvent) -> None:
        self.state = TRANSITIONS[self.state].get(event, self.state)
        self.moved.notify()

    @property
    def connected(self) -> bool:
        return self.state is ChannelState.CONNECTED

    @property
    def closed(self) -> bool:
        return self.state not in LIVE

    @property
    def failure_reported(self) -> bool:
        return self.state in REPORTED

    @property
    def messages_sent(self) -> int:
        return self.outbox.queued - self.outbox.ended

    @property
    def unconfirmed(self) -> int:
        return max(self.messages_sent - self.outbox.acknowledged, 0)

    @property
    def shares_memory(self) -> bool:
        """Whether both sides have a segment, or had one until the session ended."""
        segment = self.outbox.segment
        return self._has_shared if segment is None else segment.is_shared

    def stats(self) -> PeerStats:
        return PeerStats(
            connected=self.connected,
            reconnects=max(self._connections - 1, 0),
            messages_sent=self.messages_sent,
            bytes_sent=self.outbox.queued_bytes,
            messages_received=self.parser.received - self.parser.ended,
            bytes_received=self.parser.received_bytes,
            queued_messages=self.unconfirmed + self.inbox.count,
            queued_bytes=self.outbox.held_bytes + self.inbox.held_bytes,
            shared_memory=self.shares_memory,
        )

    # Sending

    async def send_in_turn(self, data: object, copy: bool) -> None:
        """Queue a message that `outbox.offer` did not take. Cancelled, it has queued nothing."""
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
            self.outbox.gated = self._waiting_sends > 0 or self.closed or self.outbox.ended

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
        self._bytes_acknowledged = self.parser.received_bytes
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
            await self.flush()
        except PeerLost:
            if not was_reported and self.state is ChannelState.PEER_LOST_REPORTED:
                raise
        self.close(Kind.BYE)

    def check_open(self) -> None:
        if self.state not in LIVE or self.outbox.ended:
            self._check_not_closed()
            raise NotOpen(f"the stream to {self.peer} has ended; send inside the `async with`")

    def _check_not_closed(self) -> None:
        if self.failure is not None:
            self.handle(ChannelEvent.REPORTED)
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

    def on_input(self) -> None:
        parser, outbox = self.parser, self.outbox
        if parser.acknowledged > outbox.acknowledged:
            outbox.acknowledge(parser.acknowledged)
            self.progress.notify()
        if parser.received != outbox.received:
            outbox.received = parser.received
            if not self._may_acknowledge_later():
                # At once: whoever gets the message may then compute for long without yielding.
                self._acknowledge()
            if parser.ended:
                self.on_end_of_stream()
            elif self.take_messages is None:
                self.arrivals.notify()

    def _may_acknowledge_later(self) -> bool:
        """An acknowledgement that rides on the next message saves a write, and a wake-up."""
        if self.parser.received_bytes - self._bytes_acknowledged >= self.late_bytes:
            return False
        if self._late_acknowledgement is None:
            self._late_acknowledgement = self._loop.call_later(_LATE_SECONDS, self._on_late)
        return not self.parser.ended

    def _on_late(self) -> None:
        self._late_acknowledgement = None
        self._acknowledge()

    def _acknowledge(self) -> None:
        self._bytes_acknowledged = self.parser.received_bytes
        self._write_now()

    def _on_read(self) -> None:
        self.on_input()
        if self.take_messages is not None:
            self.take_messages()

    def on_end_of_stream(self) -> None:
        self._finish_inbox(EndOfStream(f"{self.peer} has ended its stream"))

    def _on_control(self, frame: bytes) -> None:
        self.on_input()
        if frame[0] == Kind.BYE and self.parser.ended:
            self._lose(ChannelEvent.PEER_LOST, "it has ended its stream")
        elif frame[0] in (Kind.CLOSE, Kind.ABORT):
            cause = printable(frame[1:].decode(errors="replace"))
            is_harmless = frame[0] == Kind.CLOSE and not self.unconfirmed
            self._lose(ChannelEvent.PEER_LEFT if is_harmless else ChannelEvent.PEER_LOST, cause)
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
            self.parser,
            self.inbox,
            on_input=self._on_read,
            on_control=self._on_control,
            on_output=self.on_output,
            on_break=self.on_break,
            on_violation=self._on_violation,
        )
        self.broken_at = None
        self.handle(ChannelEvent.ATTACHED)
        self.outbox.put_control(greeting)
        self._pump.write()
        self.progress.notify()

    def share(self, segment: Segment | None) -> None:
        """Use this segment from now on, over every connection."""
        if self.outbox.segment is not None and self._trimming is not None:
            self._has_shared = self.shares_memory
            self._trimming.cancel()
            self.outbox.segment.close()
        self.outbox.segment, self._trimming = segment, None
        self.parser.share(segment)
        if segment is not None:
            self._trim(segment)

    def _trim(self, segment: Segment) -> None:
        segment.trim()
        self._trimming = self._loop.call_later(_TRIM_SECONDS, self._trim, segment)

    def abort(self, reason: str) -> None:
        """End the session now, and tell the peer why if the connection allows."""
        self._lose(ChannelEvent.PEER_LOST, reason, control_frame(Kind.ABORT, reason))

    def close(self, kind: Kind, reason: str = "") -> None:
        """End the session because this side's own block is over."""
        ending = NotOpen(f"the stream from {self.peer} is closed")
        self._shut(ChannelEvent.CLOSED, ending, control_frame(kind, reason))

    def leave(self, error: BaseException) -> None:
        """End the session because `error` ended this side's own block."""
        if isinstance(error, asyncio.CancelledError | KeyboardInterrupt):
            self.close(Kind.ABORT, "it was stopped")
        else:
            # The type alone: an exception's text may hold secrets.
            self.close(Kind.ABORT, f"it failed with {type(error).__name__}")

    def on_break(self, problem: str) -> None:
        self._detach()
        self.broken_at = self._loop.time()
        self.handle(ChannelEvent.BROKE)
        _log.info("connection broke", peer=self.peer, cause=problem)
        self._wait_for_return(self._settings.peer_timeout, problem)
        self.progress.notify()

    def _wait_for_return(self, seconds: float, problem: str) -> None:
        def expired() -> None:
            if self.state is ChannelState.GREETING:
                self._wait_for_return(_BUSY_PEER_RECHECK_SECONDS, problem)
            else:
                timeout = self._settings.peer_timeout
                self.abort(f"{problem}, and it did not come back within {timeout:g} s")

        self._deadline = PeerDeadline(seconds, expired)

    def _on_violation(self, problem: str) -> None:
        self.outbox.received = self.parser.received
        self.abort(f"the protocol was broken: {problem}")

    def _lose(self, event: ChannelEvent, cause: str, farewell: bytes = b"") -> None:
        if self.closed:
            return
        count = self.unconfirmed
        tail = f"; {count} unconfirmed message(s) may not have arrived" if count else ""
        self.failure = PeerLost(f"lost {self.peer}: {cause}{tail}", self.peer, count)
        if event is ChannelEvent.PEER_LOST and not self.parser.ended:
            _log.warning("peer lost", peer=self.peer, cause=cause, unconfirmed=count)
        self._shut(event, self.failure, farewell)

    def _shut(self, event: ChannelEvent, ending: Error, farewell: bytes) -> None:
        if self.closed:
            return
        self.handle(event)
        try:
            if farewell:
                self.say_farewell(farewell)
        finally:
            self._detach()
            if self.outbox.segment is not None:
                self.share(None)
            self.outbox.discard()
            self.progress.notify()
            self._finish_inbox(ending)
            if self.on_closed is not None:
                self.on_closed(self)
            # Without cycles, a departed peer's buffers do not wait for the garbage collector.
            self.on_ending = self.on_closed = None

    def say_farewell(self, frame: bytes) -> None:
        # Messages first: a control frame would overtake them.
        self._write_now()
        self.outbox.put_control(frame)
        self._write_now()

    def _detach(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        if self._late_acknowledgement is not None:
            self._late_acknowledgement.cancel()
        if self._pump is not None:
            self._pump.close()
        self._pump = self._deadline = self._late_acknowledgement = None
        self.parser.restart()
