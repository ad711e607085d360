"""The counters of one peer."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PeerStats:
    """A snapshot. Bytes include framing; a message that was sent again counts once."""

    connected: bool
    reconnects: int
    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int
    # The queue: sent but not yet acknowledged, or received but not yet read.
    queued_messages: int
    queued_bytes: int
