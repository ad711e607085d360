"""Channels that a test drives message by message, in place of a protocol's real peer."""

import copy

from aionet._channels.channel import Channel
from aionet._channels.dialer import Dialer
from aionet._channels.listener import Listener


class ScriptedChannel(Channel):
    def try_send(self, data):
        """Queue the message if there is room."""
        self.check_open()
        return self.put(data, True)

    async def send(self, data):
        await self.send_in_turn(data, True)

    async def recv(self):
        while not self.inbox.count:
            if self.inbox.ending is not None:
                raise copy.copy(self.inbox.ending)
            await self.arrivals.wait()
        return self.inbox.pop()


class ScriptedDialer(Dialer):
    channel_type = ScriptedChannel


class ScriptedListener(Listener):
    channel_type = ScriptedChannel
