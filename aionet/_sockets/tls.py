"""TLS over a link, through memory buffers, so that writes never have to be repeated verbatim."""

import contextlib
import socket
import ssl

from aionet._errors import ProtocolError
from aionet._session.handshake import Refusal, encode, is_tls
from aionet._sockets.link import Buffers, Link
from aionet._sockets.tls_errors import explain, only_one_side

_CHUNK_BYTES = 1 << 18


class TlsLink(Link):
    def __init__(
        self, sock: socket.socket, peer_timeout: float, context: ssl.SSLContext, host: str | None
    ) -> None:
        """`host` is the name that the server must prove, or None on the server itself."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server_side=host is None, server_hostname=host
        )
        self._host = host
        self._first_bytes = b""
        self._unsent = memoryview(b"")
        self._ciphertext = memoryview(bytearray(_CHUNK_BYTES))
        super().__init__(sock, peer_timeout)

    async def secure(self) -> None:
        """Raises ProtocolError if TLS itself fails, and OSError if the connection does."""
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:
                raise self._give_up(error) from error
            else:
                self.has_output = self._outgoing.pending > 0
                await self.write_all(b"")
                return
            self.has_output = self._outgoing.pending > 0
            await self.write_all(b"")
            await self._until(self.when_readable)
            with contextlib.suppress(BlockingIOError):
                count = self._receive()
                if not count:
                    raise ConnectionError("the connection closed during the TLS handshake")
                self._first_bytes = (self._first_bytes + self._ciphertext[: min(count, 3)])[:3]

    async def read_exactly(self, size: int) -> bytes:
        try:
            return await super().read_exactly(size)
        except ssl.SSLError as error:
            # Under TLS 1.3, this is where a client learns that its certificate was refused.
            raise ProtocolError(explain(error, self._host)) from error

    def recv_into(self, space: memoryview) -> int:
        filled = self._decrypt(space)
        while not filled:
            if not self._receive():
                return 0
            filled = self._decrypt(space)
        return filled

    def send(self, buffers: Buffers) -> int:
        self._send_ciphertext()
        taken = 0
        for buffer in buffers:
            if buffer and taken < _CHUNK_BYTES:
                taken += self._tls.write(buffer[: _CHUNK_BYTES - taken])
        # Those bytes are ours now, so they count as sent whatever the socket says.
        with contextlib.suppress(BlockingIOError):
            self._send_ciphertext()
        return taken

    def _give_up(self, error: ssl.SSLError) -> ProtocolError:
        """Tell the peer why the handshake failed, in a form that it can read."""
        # OpenSSL's word for a peer without TLS differs between its versions.
        is_plain = bool(self._first_bytes) and not is_tls(self._first_bytes)
        problem = only_one_side(self._host) if is_plain else explain(error, self._host)
        with contextlib.suppress(OSError):
            if is_plain and self._tls.server_side:
                super().send([encode(Refusal(reason=problem))])
            else:
                self.send([])  # OpenSSL's alert
        return ProtocolError(problem)

    def _decrypt(self, space: memoryview) -> int:
        filled = 0
        try:
            while filled < len(space):
                count: int = self._tls.read(len(space) - filled, space[filled:])  # type: ignore[assignment]
                if count == 0:
                    break
                filled += count
        except ssl.SSLWantReadError:
            pass
        self.has_input = filled == len(space)
        return filled

    def _receive(self) -> int:
        count = super().recv_into(self._ciphertext)
        self._incoming.write(self._ciphertext[:count])
        return count

    def _send_ciphertext(self) -> None:
        self.has_output = True
        while self._unsent or self._outgoing.pending:
            if not self._unsent:
                self._unsent = memoryview(self._outgoing.read())
            self._unsent = self._unsent[super().send([self._unsent]) :]
        self.has_output = False
