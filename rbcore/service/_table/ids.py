"""Keeps the ids that an earlier server handed out from naming this server's rows."""

import secrets
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbcore._buffer import ArrayBuffer

_FIRST_SERVED = 1 << 60  # the clock has passed this, so no server hands out a lower id
FIRST_TAGGED = 1 << 62  # no buffer's own id reaches this
_GONE = -1


def renumber(buffer: ArrayBuffer) -> None:
    """Move the ids up to the clock, which outruns any writer. All earlier ones go stale."""
    count = time.time_ns() - buffer._next_id
    if count <= len(buffer):  # the clock has been set back
        count = (1 << 44) + secrets.randbits(44)
    buffer._skip_ids(count)


class Tag:
    """Gives clients other ids than the buffer's, whose user may hold those of its rows."""

    def __init__(self, buffer: ArrayBuffer) -> None:
        self._first_new = max(buffer._next_id, _FIRST_SERVED)
        self._offset = FIRST_TAGGED + buffer.capacity + secrets.randbits(61) - buffer._next_id

    def apply(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.where(ids < 0, ids, ids + self._offset)

    def remove(self, ids: Any) -> Any:
        """Return the buffer's ids. Its own pass too, if no earlier server can have used them."""
        given = np.asarray(ids)
        if given.dtype != np.int64:
            return ids  # too narrow for a tag, or else for the buffer to refuse
        own = np.where(given < self._first_new, given, _GONE)
        return np.where(given >= FIRST_TAGGED, given - np.int64(self._offset), own)
