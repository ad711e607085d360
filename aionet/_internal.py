"""The one door through which `rbcore` and `training` reach what `aionet` does not export.

Nothing here is promised to users. `make lint` refuses any other private import across packages.
"""

from aionet._calls.answerer import Answerer, Request
from aionet._calls.caller import CALL_SLOTS, Call, Caller
from aionet._calls.conversation import Conversation, Host, Visit
from aionet._calls.loop_thread import LoopThread
from aionet._checks import LARGEST_LIMIT, check_amount, check_count, check_name, check_timeout
from aionet._codec.segment import unshared
from aionet._codec.tensors import check_carrier, from_numpy, is_tensor, to_numpy
from aionet._errors import ProtocolError
from aionet._files import locked, replacing, sync_folder
from aionet._log import get_logger
from aionet._session.outbox import Outbox
from aionet._session.pacer import Pacer
from aionet._settings import (
    CONNECT_TIMEOUT,
    MAX_MESSAGE_BYTES,
    MAX_TOKEN_BYTES,
    PEER_TIMEOUT,
    QUEUE_BYTES,
    ChannelSettings,
)
from aionet._sockets.address import Address
from aionet._sockets.memory_files import Mailbox, hand_over, memfd_create, memory_file
from aionet._tasks import (
    Line,
    PeerDeadline,
    Signal,
    Tasks,
    on_thread,
    time_limit,
    to_the_end,
    together,
)

__all__ = [  # noqa: RUF022
    # Checks of arguments, so that every call refuses the same things in the same words.
    "LARGEST_LIMIT",
    "check_amount",
    "check_count",
    "check_name",
    "check_timeout",
    # Files that survive a crash, and the log.
    "get_logger",
    "locked",
    "replacing",
    "sync_folder",
    # Tasks and waits that hold up under cancellation.
    "Line",
    "Pacer",
    "PeerDeadline",
    "Signal",
    "Tasks",
    "on_thread",
    "time_limit",
    "to_the_end",
    "together",
    # What anything that listens or connects is given.
    "CONNECT_TIMEOUT",
    "MAX_MESSAGE_BYTES",
    "MAX_TOKEN_BYTES",
    "PEER_TIMEOUT",
    "QUEUE_BYTES",
    "Address",
    "ChannelSettings",
    # Protocols of their own over the transport.
    "CALL_SLOTS",
    "Answerer",
    "Call",
    "Caller",
    "Conversation",
    "Host",
    "LoopThread",
    "ProtocolError",
    "Request",
    "Visit",
    "Outbox",
    # Memory that processes on one host share.
    "Mailbox",
    "hand_over",
    "memfd_create",
    "memory_file",
    "unshared",
    # Tensors as arrays, without loading torch.
    "check_carrier",
    "from_numpy",
    "is_tensor",
    "to_numpy",
]
