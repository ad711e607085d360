"""The counters of one peer."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PeerStats:
    """One peer's counters, as they were when `stats()` was called.

    Bytes include framing, and a message that was sent again after a cut counts once.

    Attributes:
        connected: whether a connection is up.
        reconnects: how many connections followed the first.
        messages_sent, bytes_sent: what `send` and `broadcast` have queued. 0 in a receiver.
        messages_received, bytes_received: what has arrived whole, read or not. 0 in a sender.
        queued_messages, queued_bytes: in a sender, what is not yet acknowledged; in a receiver,
            what is not yet read.
    """

    connected: bool
    reconnects: int
    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int
    queued_messages: int
    queued_bytes: int
