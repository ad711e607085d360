"""Listening sockets, which hand each new connection to a callback."""

import asyncio
import contextlib
import dataclasses
import errno
import ipaddress
import math
import os
import resource
import socket
import stat
from collections.abc import Callable

from aionet._log import get_logger
from aionet._sockets.address import Address, Endpoint
from aionet._sockets.link import close_in_children

_log = get_logger(__name__)

_BACKLOG = 4096
_ACCEPTS_PER_TURN = 64
_PAUSE_SECONDS = 0.1
_RESERVED_DESCRIPTORS = 32
_WARNING_SECONDS = 60.0


class Acceptor:
    def __init__(
        self, address: Address, on_connection: Callable[[socket.socket, str], None]
    ) -> None:
        self.address = address
        self._on_connection = on_connection
        self._sockets: list[socket.socket] = []
        self._pauses: dict[socket.socket, asyncio.TimerHandle] = {}
        self._socket_file: tuple[str, int] | None = None
        self._pid = os.getpid()
        self._warned_at = -math.inf

    @property
    def is_local(self) -> bool:
        return all(
            sock.family == socket.AF_UNIX or ipaddress.ip_address(sock.getsockname()[0]).is_loopback
            for sock in self._sockets
        )

    async def open(self) -> None:
        """Raises OSError, naming the address. Nothing stays open then, or if cancelled."""
        self._loop = asyncio.get_running_loop()
        try:
            self._bind_all(await self.address.resolve())
        except OSError as error:
            self.close()
            fix = "; choose another address" if error.errno == errno.EADDRINUSE else ""
            message = f"cannot listen on {self.address}: {error.strerror or error}{fix}"
            raise (OSError(error.errno, message) if error.errno else OSError(message)) from None
        for sock in self._sockets:
            self._listen(sock)

    def close(self) -> None:
        is_owner = os.getpid() == self._pid
        for pause in self._pauses.values():
            pause.cancel()
        for sock in self._sockets:
            if is_owner:
                self._loop.remove_reader(sock.fileno())
            sock.close()
        self._sockets.clear()
        if self._socket_file is not None and is_owner:
            (path, inode), self._socket_file = self._socket_file, None
            with contextlib.suppress(OSError):
                if os.stat(path).st_ino == inode:
                    os.unlink(path)

    def _bind_all(self, endpoints: list[Endpoint]) -> None:
        for index, (family, where) in enumerate(endpoints):
            try:
                self._bind(family, where)
            except OSError as error:
                # A name may also have addresses of a family that this host has switched off.
                is_absent = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
                if not is_absent or (index == len(endpoints) - 1 and not self._sockets):
                    raise

    def _bind(self, family: socket.AddressFamily, where: str | tuple[object, ...]) -> None:
        with contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(close_in_children(socket.socket(family)))
            if isinstance(where, str):
                _remove_stale_socket(where)
                sock.bind(where)
                self._socket_file = (os.path.abspath(where), os.stat(where).st_ino)
            else:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sock.bind((where[0], self.address.port, *where[2:]))
                self.address = dataclasses.replace(self.address, port=sock.getsockname()[1])
            sock.listen(_BACKLOG)
            sock.setblocking(False)
            on_failure.pop_all()
        self._sockets.append(sock)

    def _listen(self, listening: socket.socket) -> None:
        self._loop.add_reader(listening.fileno(), self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                sock, origin = listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                # Out of descriptors, most likely. The socket stays readable, so do not spin.
                self._warn(str(error))
                self._loop.remove_reader(listening.fileno())
                pause = self._loop.call_later(_PAUSE_SECONDS, self._listen, listening)
                self._pauses[listening] = pause
                return
            if _is_reserved(sock.fileno()):
                sock.close()  # its dialer tries again, until its own time is up
                self._warn("the last file descriptors are kept for files, such as snapshots")
                continue
            peer = self.address if self.address.path else Address(origin[0], origin[1])
            self._on_connection(close_in_children(sock), str(peer))

    def _warn(self, cause: str) -> None:
        if (now := self._loop.time()) - self._warned_at >= _WARNING_SECONDS:
            self._warned_at = now
            _log.warning(
                "cannot accept",
                address=str(self.address),
                cause=cause,
                fix=f"raise `ulimit -n` from {_descriptor_limit()}, or connect fewer peers",
            )


def _descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _is_reserved(descriptor: int) -> bool:
    """The lowest free number is always given out, so a high one means that few are left."""
    limit = _descriptor_limit()
    return 0 < limit <= descriptor + min(_RESERVED_DESCRIPTORS, limit // 4)


def _remove_stale_socket(path: str) -> None:
    """A killed listener leaves its socket file behind. Any other file is left alone."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if stat.S_ISSOCK(os.stat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)
