"""Files in memory, and handing one to another process of the same user on the same host."""

import contextlib
import ctypes
import fcntl
import hmac
import os
import re
import secrets
import socket
import struct
from collections.abc import Iterator
from typing import Self

from aionet._errors import ProtocolError
from aionet._sockets.link import close_in_children

# Linux's own numbers. A Python that was built against an old C library, as conda's is, has
# neither their names nor `os.memfd_create`.
MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
F_ADD_SEALS, F_GET_SEALS = 1033, 1034
F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1, 2, 4

_LIBC = ctypes.CDLL(None, use_errno=True)
_TICKET = re.compile(r"([0-9a-f]{32})([0-9a-f]{32})")
_CREDENTIALS = struct.Struct("iII")  # process, user and group
_BACKLOG = 8


def memfd_create(name: str) -> int:
    """Return the descriptor of an empty file in memory, which can be sealed."""
    descriptor: int = _LIBC.memfd_create(name.encode(), MFD_CLOEXEC | MFD_ALLOW_SEALING)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor


@contextlib.contextmanager
def memory_file(size: int) -> Iterator[int]:
    """Give the descriptor of a new file, which takes memory only as it is written."""
    descriptor = memfd_create("aionet")
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
        yield descriptor
    finally:
        os.close(descriptor)


def hand_over(descriptor: int, ticket: str) -> None:
    """Leave a file in the `Mailbox` that has this `ticket`. It never waits.

    Raises:
        OSError: that is on another host or is another user's, or descriptors have run out.
    """
    if not (parts := _TICKET.fullmatch(ticket)):
        raise ConnectionRefusedError("that is no mailbox's ticket")
    with _new_socket() as sock:
        sock.connect(_address(parts[1]))
        if not _is_own_user(sock):
            raise PermissionError("the mailbox is another user's")
        socket.send_fds(sock, [parts[2].encode()], [descriptor], socket.MSG_NOSIGNAL)


class Mailbox:
    """An abstract Unix socket that takes one file, from whoever has been told its `ticket`.

    Raises:
        OSError: descriptors have run out.
    """

    def __init__(self) -> None:
        name, self._secret = secrets.token_hex(16), secrets.token_hex(16)
        self.ticket = name + self._secret
        self._socket = _new_socket()
        try:
            self._socket.bind(_address(name))
            self._socket.listen(_BACKLOG)
        except OSError:
            self._socket.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    @contextlib.contextmanager
    def collect(self, size: int) -> Iterator[int]:
        """Give the descriptor of the file that has been left. It never waits.

        Raises:
            OSError: there is none, or descriptors have run out.
            ProtocolError: it has another `size`, or touching it could end this process.
        """
        descriptor = self._receive()
        try:
            _check(descriptor, size)
            yield descriptor
        finally:
            os.close(descriptor)

    def _receive(self) -> int:
        for _ in range(_BACKLOG + 1):
            with self._socket.accept()[0] as visitor, contextlib.suppress(BlockingIOError):
                visitor.setblocking(False)
                if not _is_own_user(visitor):
                    continue
                secret, descriptors, _, _ = socket.recv_fds(visitor, 64, 1)
                if descriptors and hmac.compare_digest(secret, self._secret.encode()):
                    os.set_inheritable(descriptors[0], False)
                    for spare in descriptors[1:]:
                        os.close(spare)
                    return descriptors[0]
                for descriptor in descriptors:
                    os.close(descriptor)
        raise ConnectionError("nobody who knows the secret has left a file")


def _check(descriptor: int, size: int) -> None:
    try:
        seals = fcntl.fcntl(descriptor, F_GET_SEALS)
    except OSError:
        seals = 0
    # Only a file of huge pages has a limit, beyond which a touch is a SIGBUS.
    with memory_file(0) as plain:
        is_plain = os.fstat(plain).st_dev == os.fstat(descriptor).st_dev
    if not (is_plain and seals & F_SEAL_SHRINK):
        raise ProtocolError(
            "its shared memory is not a plain memfd that is sealed against shrinking"
        )
    if (actual := os.fstat(descriptor).st_size) != size:
        raise ProtocolError(f"its shared memory has {actual} bytes, and not {size}")


def _new_socket() -> socket.socket:
    return close_in_children(
        socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    )


def _address(name: str) -> str:
    return f"\0aionet-{name}"


def _is_own_user(sock: socket.socket) -> bool:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
