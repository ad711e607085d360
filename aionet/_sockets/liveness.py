"""Finds a vanished host from what its kernel answers, so that a busy process never looks dead.

Keep-alive covers an idle connection. With data in flight the kernel sends no keep-alives, and
TCP_USER_TIMEOUT would also cut a live peer that is merely not reading. So we ask the kernel
whether its retransmissions and window probes go unanswered.
"""

import contextlib
import socket
import struct
import sys

_TCP_RTO_MAX_MS = 44  # Linux 6.15
# Of struct tcp_info: retransmits, probes, last_data_recv and last_ack_recv.
_TCP_INFO = struct.Struct("=2xBB48xII")


def silence_limit(peer_timeout: float) -> int:
    """The seconds of silence after which a connection is suspect."""
    return int(min(max(peer_timeout / 3, 1), 10))


def keep_alive(sock: socket.socket, silence: int) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, silence)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
        # Without it, probes of a closed window back off to two minutes apart.
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, max(1000, 500 * silence))


def has_vanished(sock: socket.socket, silence: int) -> bool:
    if sys.platform != "linux":
        return False
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmits, probes, data_age_ms, ack_age_ms = _TCP_INFO.unpack(info)
    return bool(max(retransmits, probes) >= 3 and min(data_age_ms, ack_age_ms) >= 1000 * silence)
