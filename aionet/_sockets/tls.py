"""TLS over a link, through memory buffers, so that writes never have to be repeated verbatim."""

import contextlib
import socket
import ssl

from aionet._errors import ProtocolError
from aionet._session.handshake import Refusal, encode, is_tls
from aionet._sockets.address import is_numeric
from aionet._sockets.link import Buffers, Link

_CHUNK_BYTES = 1 << 18
# OpenSSL's X509_V_ERR codes.
_OUT_OF_DATE = {9, 10}
_UNTRUSTED = {2, 7, 18, 19, 20, 21}
_WRONG_NAME = {62, 64}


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
                is_done = True
            except ssl.SSLWantReadError:
                is_done = False
            except ssl.SSLError as error:
                raise self._give_up(error) from error
            self.has_output = self._outgoing.pending > 0
            await self.write_all(b"")
            if is_done:
                return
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
            raise ProtocolError(_explain(error, self._host)) from error

    def recv_into(self, space: memoryview) -> int:
        while not (filled := self._decrypt(space)):
            if not self._receive():
                return 0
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
        problem = _only_one_side(self._host) if is_plain else _explain(error, self._host)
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


def _only_one_side(host: str | None) -> str:
    this, peer = _sides(host)
    return f"the {this} uses TLS and the {peer} does not; pass ssl= on both sides or on neither"


def _explain(error: ssl.SSLError, host: str | None) -> str:
    """Why a handshake failed, and what to do about it. `host` is as in `TlsLink`."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS failed ({error.verify_message.rstrip('.')}): {_unverified(error, host)}"
    reason = getattr(error, "reason", None) or str(error)
    return f"TLS failed ({reason}): {_not_agreed(reason, host)}"


def _unverified(error: ssl.SSLCertVerificationError, host: str | None) -> str:
    this, peer = _sides(host)
    if error.verify_code in _WRONG_NAME and host is not None:
        return (
            f"the server's certificate does not name {host}; connect to a host that it names, "
            f"or make one with subjectAltName={'IP' if is_numeric(host) else 'DNS'}:{host}"
        )
    if error.verify_code in _UNTRUSTED:
        return (
            f"the {this} does not trust the {peer}'s certificate; "
            "pass ssl= with that certificate, or its authority's, as the CA file"
        )
    if error.verify_code in _OUT_OF_DATE:
        return f"the {peer}'s certificate is not valid now; renew it, or set the hosts' clocks"
    return f"the {this} does not accept the {peer}'s certificate; make a new one"


def _not_agreed(reason: str, host: str | None) -> str:
    this, peer = _sides(host)
    if reason.endswith(("CERTIFICATE_REQUIRED", "DID_NOT_RETURN_A_CERTIFICATE")):
        return (
            "the server wants a certificate from the client; "
            "call load_cert_chain on the client's context"
        )
    if "ALERT" in reason and any(word in reason for word in ("CERTIFICATE", "_CA", "DECRYPT")):
        return f"the {peer} does not accept the {this}'s certificate; the {peer}'s error says why"
    if reason.endswith(("NO_SHARED_CIPHER", "SIGNATURE_ALGORITHM", "HANDSHAKE_FAILURE")):
        return (
            "the server has no certificate, or no cipher that the client has; "
            "call load_cert_chain on the server's context"
        )
    if reason.endswith(("PROTOCOL_VERSION", "UNSUPPORTED_PROTOCOL")):
        return "the two sides have no TLS version in common; widen either context's versions"
    return "check ssl= and the certificates on both sides"


def _sides(host: str | None) -> tuple[str, str]:
    """What to call this side, and its peer."""
    return ("server", "client") if host is None else ("client", "server")
