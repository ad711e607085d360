"""The states of a channel, and the events that move it between them.

Whether either stream has ended is no state: that is a frame, so the outbox and the parser know it.
"""

from enum import Enum, auto


class ChannelState(Enum):
    # No connection: there has been none yet, or it broke and `peer_timeout` is running.
    DISCONNECTED = auto()
    # The peer's kernel took a new connection. So the peer lives, and is waited for however long.
    GREETING = auto()
    CONNECTED = auto()
    # This side's own block is over.
    CLOSED = auto()
    # The peer left its block normally, and holds all that was sent to it.
    PEER_LEFT = auto()
    PEER_LEFT_REPORTED = auto()
    # The peer died, failed, stayed away, or left some messages unconfirmed.
    PEER_LOST = auto()
    PEER_LOST_REPORTED = auto()


class ChannelEvent(Enum):
    DIALLED = auto()
    GREETING_FAILED = auto()
    ATTACHED = auto()
    BROKE = auto()
    CLOSED = auto()
    PEER_LEFT = auto()
    PEER_LOST = auto()
    # `PeerLost` has been raised in a caller.
    REPORTED = auto()


_ENDINGS = {
    ChannelEvent.CLOSED: ChannelState.CLOSED,
    ChannelEvent.PEER_LOST: ChannelState.PEER_LOST,
}

# An event that a state does not list changes nothing. So the first ending is the one that counts.
TRANSITIONS: dict[ChannelState, dict[ChannelEvent, ChannelState]] = {
    ChannelState.DISCONNECTED: {
        ChannelEvent.DIALLED: ChannelState.GREETING,
        ChannelEvent.ATTACHED: ChannelState.CONNECTED,  # a listener's side, which never dials
        **_ENDINGS,
    },
    ChannelState.GREETING: {
        ChannelEvent.ATTACHED: ChannelState.CONNECTED,
        ChannelEvent.GREETING_FAILED: ChannelState.DISCONNECTED,
        **_ENDINGS,
    },
    ChannelState.CONNECTED: {
        ChannelEvent.BROKE: ChannelState.DISCONNECTED,
        ChannelEvent.PEER_LEFT: ChannelState.PEER_LEFT,
        **_ENDINGS,
    },
    ChannelState.CLOSED: {},
    ChannelState.PEER_LEFT: {ChannelEvent.REPORTED: ChannelState.PEER_LEFT_REPORTED},
    ChannelState.PEER_LEFT_REPORTED: {},
    ChannelState.PEER_LOST: {ChannelEvent.REPORTED: ChannelState.PEER_LOST_REPORTED},
    ChannelState.PEER_LOST_REPORTED: {},
}

# Tuples, because a search by identity is quicker than hashing a member.
LIVE = (ChannelState.CONNECTED, ChannelState.GREETING, ChannelState.DISCONNECTED)
REPORTED = (ChannelState.PEER_LEFT_REPORTED, ChannelState.PEER_LOST_REPORTED)
