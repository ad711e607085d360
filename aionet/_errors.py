"""The errors of the transport."""


class Error(Exception):
    """The base of aionet's own errors."""


class EndOfStream(Error):
    """Nothing more will arrive: every sender in question has finished."""


class Refused(Error):
    """The other side answered, and will not take this connection."""


class PeerLost(Error):
    """A peer died, failed or stayed away for longer than `peer_timeout`.

    Attributes:
        peer: the sender's name, or the receiver's address.
        unconfirmed: messages that this side sent and the peer did not acknowledge.
    """

    def __init__(self, message: str, peer: str = "", unconfirmed: int = 0) -> None:
        super().__init__(message)
        self.peer = peer
        self.unconfirmed = unconfirmed


class RemoteError(Error):
    """A call failed at the server. The text has the name of the error's type, and its message.

    Attributes:
        type_name: that name alone, such as "ValueError".
    """

    def __init__(self, message: str, type_name: str = "") -> None:
        super().__init__(message)
        self.type_name = type_name


class ProtocolError(Error):
    """The peer broke the protocol. Users see it as the cause in `PeerLost` or `Refused`."""


class NotOpen(Error, RuntimeError):
    """A sender or receiver was used outside its `async with` block."""
