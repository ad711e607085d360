"""What `protocol=` may be: the native session, or DGL's, which lasts for one connection."""

import secrets
from typing import cast

from aionet._channels.channel import Channel
from aionet._channels.dialer import Dialer
from aionet._channels.listener import Listener
from aionet._session import dgl_frames
from aionet._session.handshake import Refusal
from aionet._session.parser import FrameParser
from aionet._settings import ChannelSettings
from aionet._sockets.link import Link

STREAM_SERVICE = "stream"


class DglChannel(Channel):
    """Without acknowledgements, a message counts as delivered once it is written."""

    parser_type = cast(type[FrameParser], dgl_frames.DglParser)

    def __init__(self, name: str, peer: str, settings: ChannelSettings) -> None:
        super().__init__(name, peer, settings)
        self.outbox.framer = dgl_frames.encode

    def on_input(self) -> None:
        self.arrivals.notify()
        if self.parser.ended:
            self.on_end_of_stream()
            self.abort("it has ended its stream")

    def on_output(self, all_taken: bool) -> None:
        if all_taken and not self.closed:
            self.outbox.acknowledge(self.outbox.written)
            self.progress.notify()

    def on_break(self, problem: str) -> None:
        self.abort(f"{problem} before the end of the stream")

    def say_farewell(self, frame: bytes) -> None:
        """DGL has no control frames."""


class DglDialer(Dialer):
    channel_type = DglChannel

    async def greet(self, link: Link) -> None:
        self.channel.attach(link, 0)


class DglListener(Listener):
    channel_type = DglChannel

    async def admit(self, link: Link, origin: str) -> None:
        self.add_session(secrets.token_hex(16), origin).channel.attach(link, 0)

    async def refuse(self, link: Link, refusal: Refusal) -> None:
        """DGL has no way to say why."""


_PROTOCOLS = {"aionet": (Dialer, Listener), "dgl": (DglDialer, DglListener)}


def dialer_and_listener(
    protocol: str, settings: ChannelSettings
) -> tuple[type[Dialer], type[Listener]]:
    if protocol not in _PROTOCOLS:
        raise ValueError(f"protocol must be one of {list(_PROTOCOLS)}, not {protocol!r}")
    if protocol == "dgl" and settings.token is not None:
        raise ValueError("protocol='dgl' has no handshake that could carry token=; leave it out")
    return _PROTOCOLS[protocol]
