"""Sending without waiting, in order, for code that must not be interrupted."""

from collections.abc import Callable, Hashable

import aionet
from aionet._internal import Channel, Signal
from rbcore.service._protocol import Message


class Outbox:
    """Holds what the channel has no room for. Its owner bounds that, by the protocol's credit.

    Messages are lent to the channel, so nobody may change their arrays. `on_unsendable` hears of
    one that cannot be encoded or is too large. A lost peer is for the reading side to report.
    """

    def __init__(
        self, channel: Channel, on_unsendable: Callable[[Message, Exception], None]
    ) -> None:
        self.busy = False
        self._channel = channel
        self._on_unsendable = on_unsendable
        self._held: dict[Hashable, Message] = {}
        self._changed = Signal()

    def __len__(self) -> int:
        return len(self._held)

    def put(self, message: Message, *, replaces: Hashable = None) -> None:
        """Send `message`, dropping any held one that has the same `replaces` key."""
        if not self.busy:
            try:
                if self._channel.try_send(message, copy=False):
                    return
            except aionet.Error:
                return
            except (TypeError, ValueError) as error:
                self._on_unsendable(message, error)
                return
        key = object() if replaces is None else replaces
        self._held.pop(key, None)
        self._held[key] = message
        if not self.busy:
            self.busy = True
            self._changed.notify()

    def close(self) -> None:
        """Let go of the held messages, and of the owner."""
        self._held.clear()
        self._on_unsendable = lambda message, error: None

    async def wait_until_idle(self) -> None:
        while self.busy:
            await self._changed.wait()

    async def run(self) -> None:
        """Pass on held messages as room appears, until cancelled or the peer has gone."""
        while True:
            while not self.busy:
                await self._changed.wait()
            try:
                while self._held:
                    await self._send_oldest()
            except aionet.Error:
                return
            self.busy = False
            self._changed.notify()

    async def _send_oldest(self) -> None:
        message = self._held.pop(next(iter(self._held)))
        try:
            await self._channel.send(message, copy=False)
        except (TypeError, ValueError) as error:
            self._on_unsendable(message, error)
