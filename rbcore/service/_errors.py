"""What a client hears of its server, besides `aionet.PeerLost`."""

import aionet


class ServerRestarted(aionet.Error):
    """A server was lost before it confirmed some rows. The client goes on with its successor.

    Attributes:
        unconfirmed: the rows that were sent and not confirmed. They are not sent again.
    """

    def __init__(self, message: str, unconfirmed: int = 0) -> None:
        super().__init__(message)
        self.unconfirmed = unconfirmed


class ServerFinished(aionet.Error):
    """The server's owner has called `finish`: the work is over, and so is this client.

    Attributes:
        unconfirmed: the rows that this client had taken, and that no table got.
    """

    def __init__(self, message: str, unconfirmed: int = 0) -> None:
        super().__init__(message)
        self.unconfirmed = unconfirmed
