"""Move arrays between processes: each message once and in order, as coroutines."""

from aionet import dgl
from aionet._calls.batched import Batched
from aionet._calls.client import BlockingClient, Client
from aionet._calls.server import Server
from aionet._channels.channel import PeerStats
from aionet._errors import EndOfStream, Error, PeerLost, Refused, RemoteError
from aionet._receiver import Receiver
from aionet._sender import Sender
from aionet._session.inbox import Message
from aionet._signals import cancel_on_signal

__all__ = [
    "Batched",
    "BlockingClient",
    "Client",
    "EndOfStream",
    "Error",
    "Message",
    "PeerLost",
    "PeerStats",
    "Receiver",
    "Refused",
    "RemoteError",
    "Sender",
    "Server",
    "cancel_on_signal",
    "dgl",
]
