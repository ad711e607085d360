"""Move arrays between processes: each message once and in order, as coroutines."""

from aionet import dgl
from aionet._channels.channel import PeerStats
from aionet._errors import EndOfStream, Error, PeerLost, Refused
from aionet._receiver import Receiver
from aionet._sender import Sender
from aionet._session.inbox import Message

__all__ = [
    "EndOfStream",
    "Error",
    "Message",
    "PeerLost",
    "PeerStats",
    "Receiver",
    "Refused",
    "Sender",
    "dgl",
]
