"""Channels that last for one connection, and count a message as delivered once it is written."""

import secrets
from typing import cast

from aionet._channels.channel import Channel
from aionet._channels.dialer import Dialer
from aionet._channels.listener import Listener
from aionet._dgl.codec import encode
from aionet._dgl.reader import DglReader
from aionet._errors import Error
from aionet._session.handshake import Refusal
from aionet._session.reader import Reader
from aionet._settings import ChannelSettings
from aionet._sockets.link import Link


class DglChannel(Channel):
    def __init__(self, name: str, peer: str, settings: ChannelSettings) -> None:
        super().__init__(name, peer, settings)
        self.outbox.framer = encode

    def _make_reader(self, settings: ChannelSettings) -> Reader:
        return cast(Reader, DglReader(self.inbox, settings.max_message_bytes))

    def _on_input(self) -> None:
        self.arrivals.notify()
        if self.reader.ended:
            self._on_end_of_stream()
            self._lose("it has ended its stream")

    def _on_output(self) -> None:
        if self._pump is not None and not self._pump.holds_output and not self.closed:
            self.outbox.acknowledge(self.outbox.written)
            self.progress.notify()

    def _on_break(self, problem: str) -> None:
        self._lose(f"{problem} before the end of the stream")

    def _shut(self, ending: Error, farewell: bytes) -> None:
        super()._shut(ending, b"")


class DglDialer(Dialer):
    def _make_channel(self) -> Channel:
        return DglChannel(self._name, str(self._address), self._settings)

    async def _greet(self, link: Link) -> None:
        await link.secure()
        self.channel.attach(link, 0)


class DglListener(Listener):
    async def _admit(self, link: Link, origin: str) -> None:
        self._check_vacancy()
        name = self._free_name()
        channel = DglChannel(name, name, self._settings)
        self._register(secrets.token_hex(16), channel, origin)
        channel.attach(link, 0)

    async def _refuse(self, link: Link, refusal: Refusal) -> None:
        """DGL has no way to say why."""
