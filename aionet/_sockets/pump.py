"""Moves bytes between one connection and a channel's queues."""

import asyncio
from collections.abc import Callable

from aionet._errors import ProtocolError
from aionet._session.inbox import Inbox
from aionet._session.outbox import Outbox
from aionet._session.parser import FrameParser
from aionet._sockets.link import Link

# One peer's share of a loop turn.
_READ_BYTES = 1 << 20
_READ_MESSAGES = 1024
_WRITE_BYTES = 4 << 20
# A queue that is more than half full looks for room this often.
_ROOM_POLL_SECONDS = 0.05


class Pump:
    """Lives as long as its connection. It tells its channel what happens through callbacks."""

    def __init__(
        self,
        link: Link,
        outbox: Outbox,
        parser: FrameParser,
        inbox: Inbox,
        *,
        on_input: Callable[[], None],
        on_control: Callable[[bytes], None],
        on_output: Callable[[bool], None],
        on_break: Callable[[str], None],
        on_violation: Callable[[str], None],
    ) -> None:
        self._link, self._outbox, self._parser, self._inbox = link, outbox, parser, inbox
        self._on_input, self._on_control, self._on_output = on_input, on_control, on_output
        self._on_break, self._on_violation = on_break, on_violation
        self._loop = asyncio.get_running_loop()
        self._resumption: asyncio.Handle | None = None
        self._can_write = True
        self._is_open = link.is_attached = True
        link.when_readable(self._read)
        if link.has_input:
            self._resume_soon()

    def write(self) -> None:
        """Write what the kernel takes now, and the rest when it takes more."""
        link, outbox = self._link, self._outbox
        budget = _WRITE_BYTES
        try:
            while self._can_write and ((buffers := outbox.gather()) or link.has_output):
                if budget <= 0:
                    raise BlockingIOError
                count = link.send(buffers)
                outbox.advance(count)
                budget -= count
        except BlockingIOError:
            outbox.advance(0)
            link.when_writable(self.write)
        except OSError:
            # The break is reported by `_read`, once all that the peer sent has been taken in.
            self._can_write = False
            link.when_writable(None)
        else:
            link.when_writable(None)
        self._on_output(not link.has_output)

    def close(self) -> None:
        self._is_open = self._can_write = False
        self._stop_waiting()
        self._link.close()

    def _read(self) -> None:
        try:
            problem = self._take_input()
            self._parser.release_buffer()
            if self._is_open:
                self._on_input()
        except (ProtocolError, MemoryError) as error:
            self._on_violation(str(error) or "there is no memory for its message")
            return
        if problem and self._is_open:
            self._on_break("its host stopped answering" if self._link.vanished else problem)

    def _take_input(self) -> str:
        """Returns why the connection is over, or ""."""
        link, parser = self._link, self._parser
        budget, last_message = _READ_BYTES, parser.received + _READ_MESSAGES
        if parser.wanted and not self._parse():
            return ""
        while True:
            space = parser.space()
            try:
                count = link.recv_into(space)
            except BlockingIOError:
                return ""
            except OSError as error:
                return str(error)
            if count == 0:
                return "the connection closed"
            is_drained = count < len(space)
            parser.advance(count)
            budget -= count
            if not self._parse() or is_drained:
                return ""
            if budget <= 0 or parser.received >= last_message:
                if link.has_input:
                    self._resume_soon()
                return ""

    def _parse(self) -> bool:
        """False if reading has to stop."""
        while (frame := self._parser.parse()) is not None:
            self._on_control(frame)
            if not self._is_open:
                return False
        if self._parser.wanted:
            self._link.when_readable(None)
            self._stop_waiting()
            self._inbox.on_room = self._resume_soon
            self._resumption = self._loop.call_later(_ROOM_POLL_SECONDS, self._resume)
            return False
        return True

    def _resume_soon(self) -> None:
        self._stop_waiting()
        self._resumption = self._loop.call_soon(self._resume)

    def _resume(self) -> None:
        self._stop_waiting()
        if self._inbox.has_room(self._parser.wanted):
            self._link.when_readable(self._read)
        self._read()

    def _stop_waiting(self) -> None:
        self._inbox.on_room = None
        if self._resumption is not None:
            self._resumption.cancel()
            self._resumption = None
