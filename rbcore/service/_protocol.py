"""What clients and servers agree on. docs/reference/service-protocol.md describes their messages.

Both sides always read, so neither can stall the other. What bounds the server's queues is credit,
and it disconnects a client that overdraws: a client sends a chunk only while its unconfirmed
chunks for that table cost less than the server's window, and keeps few calls open.
"""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

import aionet
from rbcore import NotEnoughData, SchemaError

Message = tuple[Any, ...]

SERVICE = "replay/1"  # the handshake refuses any other version

# Calls that may wait for ever have slots of their own, so that they never keep out the rest.
WAITING_OPERATIONS = frozenset(
    {
        "draw",
        "take",
        "reserve",
        "await_offer",
        "sample",
        "sample_windows",
        "sample_groups",
        "latest",
        "weights",
    }
)
# Nobody waits for these, and each follows from a draw, so they have slots of their own too.
FOLLOWING_OPERATIONS = frozenset({"settle", "recall", "refund"})
MAX_BATCH_ROWS = 1 << 20
MAX_GROUPS = 1024

_CHUNK_OVERHEAD = 1024  # the objects around a chunk, so that the window bounds tiny chunks too

# Subclasses come before their bases.
_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        SchemaError,
        NotEnoughData,
        KeyError,
        ValueError,
        TypeError,
        OverflowError,
        MemoryError,
    )
}
CALLER_ERRORS = tuple(_ERRORS.values())


class ServerRestarted(aionet.Error):
    """A server was lost before it confirmed some rows. The client goes on with its successor.

    Attributes:
        unconfirmed: the rows that were sent and not confirmed. They are not sent again.
        rolled_back: the rows that had been confirmed, and that the successor lacks.
    """

    def __init__(self, message: str, unconfirmed: int = 0, *, rolled_back: int = 0) -> None:
        super().__init__(message)
        self.unconfirmed = unconfirmed
        self.rolled_back = rolled_back


class ServerFinished(aionet.Error):
    """The server's owner has called `finish`: the work is over, and so is this client.

    Attributes:
        unconfirmed: the rows that this client had taken, that no server confirmed, and that no
            earlier error has counted.
    """

    def __init__(self, message: str, unconfirmed: int = 0) -> None:
        super().__init__(message)
        self.unconfirmed = unconfirmed


def chunk_cost(arrays: Sequence[NDArray[Any]]) -> int:
    cost = _CHUNK_OVERHEAD
    for array in arrays:
        cost += array.nbytes
    return cost


def pack_error(error: BaseException) -> tuple[str, str]:
    for name, kind in _ERRORS.items():
        if isinstance(error, kind):
            # str() of a KeyError would add a layer of quotes.
            return name, str(error.args[0] if kind is KeyError and error.args else error)
    if isinstance(error, aionet.Error):
        return "", str(error)
    return "", f"the replay server failed with {error!r}. Its log has the traceback."


def unpack_error(kind: str, text: str) -> Exception:
    return _ERRORS.get(kind, aionet.Error)(text)
