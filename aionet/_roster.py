"""A receiver's senders: who may still deliver, and what became of the others."""

from dataclasses import dataclass, replace

from aionet._channels.channel import Channel, PeerStats
from aionet._errors import EndOfStream, Error, PeerLost
from aionet._session.inbox import Inbox, InboxLine

_REMEMBERED_SENDERS = 1024


@dataclass
class _Departed:
    stats: PeerStats
    # A loss that has not been raised yet.
    loss: PeerLost | None
    was_lost: bool


class Roster:
    def __init__(self, expected: int | None) -> None:
        self.expected = expected
        self.arrived = 0
        self.line = InboxLine()
        # A name has several channels when it was reused while older messages were unread.
        self._present: dict[str, list[Channel]] = {}
        self._departed: dict[str, _Departed] = {}

    @property
    def names(self) -> list[str]:
        return list(self._present)

    @property
    def all_arrived(self) -> bool:
        return self.arrived >= (self.expected or 1)

    def add(self, channel: Channel) -> None:
        self.arrived += 1
        self._present.setdefault(channel.name, []).append(channel)
        self._departed.pop(channel.name, None)
        channel.inbox.join(self.line)

    def retire_if_done(self, inbox: Inbox) -> None:
        """Let a finished sender go, unless `recv` still has something to say about it."""
        owes_a_loss = self.expected is not None and isinstance(inbox.ending, PeerLost)
        if inbox.ending is not None and not inbox.count and not owes_a_loss:
            self._retire(inbox)

    def raise_next_ending(self) -> None:
        """Deal with the endings at the front of the line, as `recv` must."""
        while (inbox := self.line.take_finished()) is not None:
            departed = self._retire(inbox)
            if self.expected is not None and departed.was_lost:
                raise self._ending(inbox.name)
        if self.arrived == self.expected and not self._present:
            raise EndOfStream(f"all {self.expected} sender(s) have finished")

    def ready_inbox(self, name: str) -> Inbox | None:
        """This sender's inbox if it holds a message, or None if one may yet come."""
        while name in self._present:
            inbox = self._present[name][0].inbox
            if inbox.count:
                return inbox
            if inbox.ending is None:
                return None
            if self._retire(inbox).was_lost:
                break
        if name in self._departed:
            raise self._ending(name)
        if self.arrived == self.expected:
            known = sorted({*self._present, *self._departed})
            raise ValueError(f"no sender is called {name!r}; the senders are {known}")
        return None

    def stats(self) -> dict[str, PeerStats]:
        departed = {name: each.stats for name, each in self._departed.items()}
        return departed | {name: channels[-1].stats() for name, channels in self._present.items()}

    def clear(self) -> int:
        """Drop every queue, and return the number of messages that nobody read."""
        unread = 0
        for channel in [each for channels in self._present.values() for each in channels]:
            unread += channel.inbox.count
            self._retire(channel.inbox)
        return unread

    def _retire(self, inbox: Inbox) -> _Departed:
        self.line.leave(inbox)
        channels = self._present[inbox.name]
        [channel] = [each for each in channels if each.inbox is inbox]
        channels.remove(channel)
        if not channels:
            del self._present[inbox.name]
        loss = inbox.ending if isinstance(inbox.ending, PeerLost) else None
        stats = replace(channel.stats(), connected=False)
        departed = self._departed[inbox.name] = _Departed(stats, loss, loss is not None)
        if len(self._departed) > (self.expected or _REMEMBERED_SENDERS):
            del self._departed[next(iter(self._departed))]
        return departed

    def _ending(self, name: str) -> Error:
        departed = self._departed[name]
        loss, departed.loss = departed.loss, None
        fate = "was lost" if departed.was_lost else "has ended its stream"
        return loss or EndOfStream(f"the sender {name!r} {fate}")
