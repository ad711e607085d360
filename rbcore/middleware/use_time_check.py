"""Delete records that have been sampled often enough."""

import math
from collections import Counter
from typing import Any

from rbcore._deque_buffer import DequeBuffer
from rbcore._objects.draws import records_in
from rbcore._objects.store import Watcher
from rbcore.buffer import Buffer, BufferedData
from rbcore.middleware._layer import Chain, Middleware, layer

__all__ = ["use_time_check"]


def use_time_check(buffer_: Buffer, max_use: float = math.inf) -> Middleware:
    """Count appearances in `meta["use_count"]`, and delete a record that reaches `max_use`.

    The result in which it does so still holds it. This layer raises no errors of its own.

    Args:
        buffer_: the buffer that will use this middleware.
        max_use: how often a record may be sampled.
    """
    return layer(sample=_UseCounts(buffer_, max_use).sample)


class _UseCounts(Watcher):
    def __init__(self, buffer: Buffer, max_use: float) -> None:
        self._buffer = buffer
        self._max_use = max_use
        self._counts: Counter[str] = Counter()
        self._store = buffer.storage if isinstance(buffer, DequeBuffer) else None
        if self._store is not None:
            self._store.watch(self)

    def sample(self, chain: Chain, *args: Any, **kwargs: Any) -> Any:
        result = chain(*args, **kwargs)
        records = list(records_in(result))
        self._counts.update(record.index for record in records)
        for record in records:
            record.meta["use_count"] = self._counts[record.index]
        spent = [index for index in dict.fromkeys(r.index for r in records) if self._settle(index)]
        if spent:
            self._buffer.delete(spent)
        for index in spent:
            self._counts.pop(index, None)
        return result

    def _settle(self, index: str) -> bool:
        """Write the count to the stored record, and return whether that is to be deleted."""
        if self._store is not None:
            # An inner layer may have returned a copy, or deleted the record.
            if index not in self._store.serials:
                del self._counts[index]
                return False
            self._store.find(index).meta["use_count"] = self._counts[index]
        return self._counts[index] >= self._max_use

    def _on_remove(self, record: BufferedData) -> None:
        self._counts.pop(record.index, None)

    def _on_clear(self) -> None:
        self._counts.clear()
