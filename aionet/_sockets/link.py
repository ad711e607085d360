"""One non-blocking connection: its place on the event loop, and finding out that it is dead."""

import asyncio
import contextlib
import ipaddress
import os
import socket
import struct
import sys
import weakref
from collections.abc import Callable, Sequence

from aionet._tasks import Signal

Buffers = Sequence[bytes | memoryview]

_WATCH_SECONDS = 0.5
_TCP_RTO_MAX_MS = 44  # Linux 6.15
# Of struct tcp_info: retransmits, probes, last_data_recv and last_ack_recv.
_TCP_INFO = struct.Struct("=2xBB48xII")

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Link:
    """`recv_into` and `send` raise BlockingIOError instead of waiting."""

    # Whether input is held here, where the loop cannot see it, and whether output is.
    has_input = False
    has_output = False
    # Whether a channel has taken over the duty of closing it.
    is_attached = False

    def __init__(self, sock: socket.socket, peer_timeout: float) -> None:
        self._socket = sock
        self.descriptor = sock.fileno()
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
            self._silence = silence_limit(peer_timeout)
            _keep_alive(sock, self._silence)
            self._watchdog = self._loop.call_later(self._silence, self._watch)

    @property
    def is_local(self) -> bool:
        """Whether the peer may be on this host."""
        if self._socket.family == socket.AF_UNIX:
            return True
        own, peers = self._socket.getsockname()[0], self._socket.getpeername()[0]
        return own == peers or ipaddress.ip_address(peers).is_loopback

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
                self._loop.remove_reader(self.descriptor)
            else:
                self._loop.add_reader(self.descriptor, callback)

    def when_writable(self, callback: Callable[[], object] | None) -> None:
        if callback != self._on_writable:
            self._on_writable = callback
            if callback is None:
                self._loop.remove_writer(self.descriptor)
            else:
                self._loop.add_writer(self.descriptor, callback)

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
        if _has_vanished(self._socket, self._silence):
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


def silence_limit(peer_timeout: float) -> int:
    """The seconds of silence after which a connection is suspect."""
    return int(min(max(peer_timeout / 3, 1), 10))


def _keep_alive(sock: socket.socket, silence: int) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, silence)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
        # Without it, probes of a closed window back off to two minutes apart.
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, max(1000, 500 * silence))


def _has_vanished(sock: socket.socket, silence: int) -> bool:
    """Whether the kernel's retransmissions and window probes go unanswered.

    So a busy process never looks dead. Keep-alive covers only an idle connection, and
    TCP_USER_TIMEOUT would also cut a live peer that is merely not reading.
    """
    if sys.platform != "linux":
        return False
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmits, probes, data_age_ms, ack_age_ms = _TCP_INFO.unpack(info)
    return bool(max(retransmits, probes) >= 3 and min(data_age_ms, ack_age_ms) >= 1000 * silence)


def close_in_children(sock: socket.socket) -> socket.socket:
    """Keep this socket out of forked children, such as a data loader's workers.

    A child's copy would keep the connection or the port open after its parent is killed, and the
    peer would wait for ever.
    """
    _sockets.add(sock)
    return sock


def _close_copies() -> None:
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_copies)
