"""One non-blocking connection, and its registration with the event loop."""

import asyncio
import contextlib
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Callable, Sequence

from aionet._sockets import liveness
from aionet._tasks import Signal

Buffers = Sequence[bytes | memoryview]

_WATCH_SECONDS = 0.5


class Link:
    """`recv_into` and `send` raise BlockingIOError instead of waiting."""

    # Whether input is held here, where the loop cannot see it, and whether output is.
    has_input = False
    has_output = False
    # Whether a channel has taken over the duty of closing it.
    is_attached = False

    def __init__(self, sock: socket.socket, peer_timeout: float) -> None:
        self._socket = sock
        self._descriptor = sock.fileno()
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._on_readable: Callable[[], object] | None = None
        self._on_writable: Callable[[], object] | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self.vanished = False
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _drop_pacing_on_loopback(sock)
            self._silence = liveness.silence_limit(peer_timeout)
            liveness.keep_alive(sock, self._silence)
            self._watchdog = self._loop.call_later(self._silence, self._watch)

    def recv_into(self, space: memoryview) -> int:
        return self._socket.recv_into(space)

    def send(self, buffers: Buffers) -> int:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "this connection belongs to the parent of a fork; open a new one in the child"
            )
        return self._socket.sendmsg(buffers, (), socket.MSG_NOSIGNAL)

    def has_hung_up(self) -> bool:
        try:
            return not self._socket.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False

    def when_readable(self, callback: Callable[[], object] | None) -> None:
        if callback != self._on_readable:
            self._on_readable = callback
            if callback is None:
                self._loop.remove_reader(self._descriptor)
            else:
                self._loop.add_reader(self._descriptor, callback)

    def when_writable(self, callback: Callable[[], object] | None) -> None:
        if callback != self._on_writable:
            self._on_writable = callback
            if callback is None:
                self._loop.remove_writer(self._descriptor)
            else:
                self._loop.add_writer(self._descriptor, callback)

    async def secure(self) -> None:
        """Do whatever must precede the first frame."""

    async def read_exactly(self, size: int) -> bytes:
        """For the handshake. Raises ConnectionError if the peer closes first."""
        data = bytearray(size)
        space = memoryview(data)
        while space:
            try:
                count = self.recv_into(space)
            except BlockingIOError:
                await self._until(self.when_readable)
                continue
            if count == 0:
                raise ConnectionError("the connection closed during the handshake")
            space = space[count:]
        return bytes(data)

    async def write_all(self, data: bytes) -> None:
        """For the handshake."""
        while data or self.has_output:
            try:
                data = data[self.send([data]) :]
            except BlockingIOError:
                await self._until(self.when_writable)

    def close(self) -> None:
        if self._socket.fileno() < 0:
            return
        if self._watchdog is not None:
            self._watchdog.cancel()
        self.when_readable(None)
        self.when_writable(None)
        self._socket.close()

    async def _until(self, when_ready: Callable[[Callable[[], object] | None], None]) -> None:
        ready = Signal()
        when_ready(ready.notify)
        try:
            await ready.wait()
        finally:
            when_ready(None)

    def _watch(self) -> None:
        if liveness.has_vanished(self._socket, self._silence):
            self.vanished = True
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # whoever reads it now sees the end
        else:
            self._watchdog = self._loop.call_later(_WATCH_SECONDS, self._watch)


def _drop_pacing_on_loopback(sock: socket.socket) -> None:
    # Loopback has no congestion, and where BBR is the default its pacing halves the rate.
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and ipaddress.ip_address(sock.getpeername()[0]).is_loopback:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
