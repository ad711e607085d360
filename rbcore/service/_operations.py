"""What a client can ask of the server. Every argument is untrusted."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import numpy as np

from aionet._settings import Settings
from rbcore import Batch, Prioritized, Uniform
from rbcore._buffer import Buffer
from rbcore.service._checks import check_count
from rbcore.service._outbox import Outbox
from rbcore.service._protocol import MAX_BATCH_ROWS
from rbcore.service._table import Table
from rbcore.service._trees import schema_bytes
from rbcore.service._weights import WeightStore

_MESSAGE_OVERHEAD = 1024
_ID_AND_WEIGHT_BYTES = 12


class Operations:
    """One client's view of the tables and the weights.

    `instant` operations have small results, and run as they arrive. `deferred` ones first wait
    for the client's outbox to be idle, so one that stops reading is owed a single large result.
    They return without suspending again once they have made it.
    """

    def __init__(
        self, tables: Mapping[str, Table], weights: WeightStore, settings: Settings, outbox: Outbox
    ) -> None:
        self._tables = tables
        self._weights = weights
        self._settings = settings
        self._outbox = outbox
        self.instant: dict[str, Callable[..., Any]] = {
            "open": self._open,
            "size": self._size,
            "update_priorities": self._update_priorities,
            "update": self._update,
            "delete": self._delete,
            "clear": self._clear,
        }
        self.deferred: dict[str, Callable[..., Awaitable[Any]]] = {
            "sample": self._sample,
            "get": self._get,
            "latest": self._latest,
            "explain": self._explain,
        }

    def table(self, name: str) -> Table:
        if name not in self._tables:
            known = ", ".join(map(repr, self._tables)) or "no tables"
            raise KeyError(f"there is no table {name!r:.100}. The server has {known}.")
        return self._tables[name]

    def _open(self, name: str, schema: Any) -> dict[str, Any]:
        """Describe a table, which first takes `schema` if it has none."""
        buffer = self.table(name).buffer
        random = isinstance(buffer.sampler, Uniform | Prioritized)
        return {
            "layout": buffer._layout() if schema is None else buffer._adopt(schema),
            "window": self._settings.queue_bytes,
            "max_message_bytes": self._settings.max_message_bytes,
            "consumes": buffer.max_uses is not None,
            "prefetchable": random and buffer.max_uses is None,
        }

    def _size(self, name: str) -> int:
        return len(self.table(name))

    def _update_priorities(self, name: str, ids: Any, priorities: Any) -> None:
        table = self.table(name)
        table.buffer.update_priorities(ids, priorities)
        table._settle()

    def _update(self, name: str, ids: Any, columns: Any) -> None:
        self.table(name).buffer.update(ids, columns)

    def _delete(self, name: str, ids: Any) -> None:
        table = self.table(name)
        table.buffer.delete(ids)
        table._settle()

    def _clear(self, name: str) -> None:
        table = self.table(name)
        table.buffer.clear()
        table._settle()

    async def _sample(
        self, name: str, batch_size: int, replace: bool, wait: bool, max_bytes: int
    ) -> tuple[Any, ...] | None:
        """Draw a batch, or without `wait` return None if it cannot be had now."""
        table = self.table(name)
        # With beta at 1, the client can raise the weights to whatever beta it wants by then.
        draw = table._plan(batch_size, 1.0, bool(replace))
        self._check_size(table.buffer, draw.rows, max_bytes)
        while True:
            await self._outbox.wait_until_idle()
            if not table._is_next(draw):
                if not wait:
                    return None
                await table._wait_for_turn(draw)
            try:
                # The table may have had no schema the first time.
                self._check_size(table.buffer, draw.rows, max_bytes)
                if not self._outbox.busy:
                    return _pack(table._take(draw))
            finally:
                table._settle()

    async def _get(self, name: str, ids: Any, max_bytes: int) -> tuple[Any, ...]:
        buffer = self.table(name).buffer
        self._check_size(buffer, np.size(ids), max_bytes)
        await self._outbox.wait_until_idle()
        return _pack(buffer.get(ids))

    async def _latest(self, name: str, newer_than: int) -> tuple[Any, ...]:
        newer_than = check_count("newer_than", newer_than, least=0)
        while self._weights.version(name) <= newer_than:
            await self._weights.changed.wait()
        await self._outbox.wait_until_idle()
        return tuple(self._weights.newest(name))

    async def _explain(self, name: str | None) -> str:
        """Say what a table, or with None the weights, would keep a caller waiting for."""
        await self._outbox.wait_until_idle()
        return self._weights.describe() if name is None else self.table(name)._describe()

    def _check_size(self, buffer: Buffer, rows: int, max_bytes: int) -> None:
        if rows > MAX_BATCH_ROWS:
            raise ValueError(
                f"a batch of {rows} rows is over the limit of {MAX_BATCH_ROWS} for one call. "
                "Ask for smaller batches."
            )
        limit = min(check_count("max_message_bytes", max_bytes), self._settings.max_message_bytes)
        size = rows * _batch_row_bytes(buffer) + _MESSAGE_OVERHEAD
        if size > limit:
            raise ValueError(
                f"a batch of {rows} rows takes about {size} bytes, but max_message_bytes is "
                f"{limit}. Ask for smaller batches, or raise it on the server and the client."
            )


def _pack(batch: Batch) -> tuple[Any, ...]:
    return dict(batch), batch.ids, batch.weights


def _batch_row_bytes(buffer: Buffer) -> int:
    schema = buffer.schema or {}
    size = schema_bytes(schema) + _ID_AND_WEIGHT_BYTES
    stack: int | None = getattr(buffer, "frame_stack", None)
    if stack and schema:
        size += 2 * (stack - 1) * schema_bytes(schema["obs"]) + 4  # stacks, and the discount
    return size
