"""Keeps the ids that an earlier server handed out from naming this server's rows."""

import secrets
import time
from typing import NamedTuple, Self

import numpy as np

from rbcore.service._table.changes import Ids, JumpIds, SkipIds
from rbcore.service._table.contents import Contents

_FIRST_SERVED = 1 << 60  # the clock has passed this, so no server hands out a lower id
FIRST_TAGGED = 1 << 62  # no buffer's own id reaches this
_GONE = -2
SHARD_SHIFT, MOST_SHARDS = 55, 256
_LOW_BITS = (1 << SHARD_SHIFT) - 1

# Code in the server's own process sees ids before they are on disk, though never this many.
AFTER_A_CRASH = JumpIds(1 << 30)


def renumbering(contents: Contents) -> SkipIds:
    """Moves the ids up to the clock, which outruns any writer, so all earlier ones go stale."""
    count = time.time_ns() - contents.core.next_id
    if count <= len(contents.buffer):  # the clock has been set back
        count = (1 << 44) + secrets.randbits(44)
    return SkipIds(count)


class Tag(NamedTuple):
    """Gives clients other ids than the buffer's, whose user may hold those of its rows."""

    first_new: int
    offset: int

    @classmethod
    def of(cls, contents: Contents) -> Self:
        next_id = contents.core.next_id
        offset = FIRST_TAGGED + contents.buffer.capacity + secrets.randbits(61) - next_id
        return cls(max(next_id, _FIRST_SERVED), offset)

    def apply(self, ids: Ids) -> Ids:
        return np.where(ids < 0, ids, ids + self.offset)

    def remove(self, ids: Ids) -> Ids:
        """Return the buffer's ids. Its own pass too, if no earlier server can have used them."""
        own = np.where(ids < self.first_new, ids, _GONE)
        return np.where(ids >= FIRST_TAGGED, ids - np.int64(self.offset), own)


class ShardTag(NamedTuple):
    """Gives a client of several servers ids that have this one's number in their top bits.

    Below that are the low bits of the served id. Held rows span far less than those can count, so
    the next id tells the rest.
    """

    number: int
    served: Tag | None
    contents: Contents

    def apply(self, ids: Ids) -> Ids:
        tagged = (ids if self.served is None else ids + self.served.offset) & _LOW_BITS
        if self.number:
            tagged |= self.number << SHARD_SHIFT
        return tagged if ids.ndim == 1 else np.where(ids < 0, ids, tagged)  # Windows have padding.

    def remove(self, ids: Ids) -> Ids:
        next_id = self.contents.core.next_id
        offset = 0 if self.served is None else self.served.offset
        own = next_id - (((next_id + offset) & _LOW_BITS) - (ids & _LOW_BITS) & _LOW_BITS)
        is_own = (ids >> SHARD_SHIFT == self.number) & (own >= 0)
        return np.where(is_own, own, np.where(ids == -1, -1, _GONE))
