"""TLS over a link, through memory buffers, so that writes never have to be repeated verbatim."""

import contextlib
import socket
import ssl

from aionet._errors import ProtocolError
from aionet._session.handshake import Refusal, encode
from aionet._sockets.link import Buffers, Link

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
                with contextlib.suppress(OSError):
                    self.send([])  # the alert that tells the peer why
                    if self._tls.server_side:  # and the same for a peer that speaks no TLS
                        Link.send(self, [encode(Refusal(reason="it expects TLS; pass ssl="))])
                raise explain(error) from error
            else:
                self.has_output = self._outgoing.pending > 0
                await self.write_all(b"")
                return
            self.has_output = self._outgoing.pending > 0
            await self.write_all(b"")
            await self._until(self.when_readable)
            with contextlib.suppress(BlockingIOError):
                if not self._receive():
                    raise ConnectionError("the connection closed during the TLS handshake")

    async def read_exactly(self, size: int) -> bytes:
        try:
            return await super().read_exactly(size)
        except ssl.SSLError as error:
            # Under TLS 1.3, this is where a client learns that its certificate was refused.
            raise explain(error) from error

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


def explain(error: ssl.SSLError) -> ProtocolError:
    return ProtocolError(f"TLS failed ({error}); check ssl= and the certificates on both sides")
