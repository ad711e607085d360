"""What a client can ask of the server. Every argument is untrusted."""

import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from aionet._internal import ChannelSettings
from rbcore import Batch, Prioritized, Uniform
from rbcore._buffer import ArrayBuffer
from rbcore.service._checks import check_count
from rbcore.service._outbox import Outbox
from rbcore.service._protocol import MAX_BATCH_ROWS, MAX_GROUPS
from rbcore.service._table.draws import Draw, Key, plan_groups, plan_rows, plan_windows
from rbcore.service._table.table import Table
from rbcore.service._trees import schema_bytes
from rbcore.service._weights import WeightStore

_T = TypeVar("_T")

_MESSAGE_OVERHEAD = 1024
_ID_AND_WEIGHT_BYTES = 13  # and a window's mask


class Operations:
    """One client's view of the tables and the weights.

    `instant` operations have small results, and run as they arrive, unless they change a table
    that is being saved. `deferred` ones first wait for the client's outbox to be idle, so
    one that stops reading is owed a single large result. They return without suspending again
    once they have made it.
    """

    def __init__(
        self,
        client: str,
        tables: Mapping[str, Table],
        weights: WeightStore,
        status: Callable[[], dict[str, Any]],
        settings: ChannelSettings,
        outbox: Outbox,
    ) -> None:
        self.rows_sampled = 0
        self.waiting_for: Counter[str] = Counter()
        self._client = client
        self._tables = tables
        self._weights = weights
        self._server_status = status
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
            "sample_windows": self._sample_windows,
            "sample_groups": self._sample_groups,
            "get": self._get,
            "latest": self._latest,
            "explain": self._explain,
            "status": self._status,
        }

    def changed_table(self, operation: str, args: tuple[Any, ...]) -> Table | None:
        """The table whose buffer an instant operation would lock, if any."""
        table = self._tables.get(args[0]) if args and isinstance(args[0], str) else None
        if table is None or operation == "size":
            return None
        return None if operation == "open" and table.buffer.schema is not None else table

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
        table.buffer.update_priorities(_own_ids(table, ids), priorities)
        table._settle()

    def _update(self, name: str, ids: Any, columns: Any) -> None:
        table = self.table(name)
        table.buffer.update(_own_ids(table, ids), columns)
        table._settle()

    def _delete(self, name: str, ids: Any) -> None:
        table = self.table(name)
        table.buffer.delete(_own_ids(table, ids))
        table._settle()

    def _clear(self, name: str) -> None:
        table = self.table(name)
        table.buffer.clear()
        table._settle()

    # Draws use a beta of 1, so the client can raise the weights to whatever beta it wants by then.

    async def _sample(
        self, name: str, batch_size: int, replace: bool, wait: bool, max_bytes: int
    ) -> tuple[Any, ...] | None:
        table = self.table(name)
        draw = plan_rows(table.buffer, batch_size, 1.0, bool(replace))
        batch = await self._draw(name, draw, wait, max_bytes)
        return None if batch is None else _pack(table, batch)

    async def _sample_windows(
        self,
        name: str,
        batch_size: int,
        length: int,
        by: Key,
        pad: bool,
        replace: bool,
        wait: bool,
        max_bytes: int,
    ) -> tuple[Any, ...] | None:
        table = self.table(name)
        draw = plan_windows(table.buffer, batch_size, length, by, bool(pad), 1.0, bool(replace))
        batch = await self._draw(name, draw, wait, max_bytes)
        return None if batch is None else (*_pack(table, batch), batch.mask)

    async def _sample_groups(
        self, name: str, count: int, by: Key, replace: bool, wait: bool, max_bytes: int
    ) -> list[tuple[Any, ...]] | None:
        table = self.table(name)
        draw = plan_groups(table.buffer, count, by, 1.0, bool(replace))
        if count > MAX_GROUPS:
            raise ValueError(
                f"{count} groups are over the limit of {MAX_GROUPS} for one call. Ask for fewer."
            )
        take = draw.take

        def take_if_sendable() -> list[Batch]:
            self._check_groups(table.buffer, count, by, bool(replace), max_bytes)
            groups = take()
            self._check_size(table.buffer, draw.count(groups), max_bytes, count)
            return groups

        draw.take = take_if_sendable
        groups = await self._draw(name, draw, wait, max_bytes)
        return None if groups is None else [_pack(table, group) for group in groups]

    def _check_groups(
        self, buffer: ArrayBuffer, count: int, by: Key, replace: bool, max_bytes: int
    ) -> None:
        """A group's size is known only once it is drawn, so judge by the worst case first."""
        most = len(buffer) * (min(count, buffer.max_uses or count) if replace else 1)
        try:
            self._check_size(buffer, most, max_bytes, count)
        except ValueError as error:
            if buffer.max_uses is not None:  # rows that are used up and not sent would be lost
                raise ValueError(f"these groups could hold every row, and {error}") from None
            if replace:
                (typical,) = buffer.sample_groups(1, by=by)
                if count * len(typical.ids) > 4 * MAX_BATCH_ROWS:
                    self._check_size(buffer, count * len(typical.ids), max_bytes)

    async def _draw(self, name: str, draw: Draw[_T], wait: bool, max_bytes: int) -> _T | None:
        """Take a draw in its turn, or without `wait` return None if it cannot be had now."""
        table = self.table(name)
        draw.client = self._client
        table._check(draw)
        self._check_size(table.buffer, draw.rows, max_bytes)
        while True:
            await self._outbox.wait_until_idle()
            if not table._is_next(draw):
                if not wait:
                    return None
                with self._waiting(f"a batch from {name!r}"):
                    await table._wait_for_turn(draw)
            try:
                # The table may have had no schema the first time.
                self._check_size(table.buffer, draw.rows, max_bytes)
                if not self._outbox.busy:
                    drawn = table._take(draw)
                    self.rows_sampled += draw.count(drawn)
                    return drawn
            finally:
                table._settle()

    async def _get(self, name: str, ids: Any, max_bytes: int) -> tuple[Any, ...]:
        table = self.table(name)
        self._check_size(table.buffer, np.size(ids), max_bytes)
        while table._paused or self._outbox.busy:
            await table._until_resumed()
            await self._outbox.wait_until_idle()
        return _pack(table, table.buffer.get(_own_ids(table, ids)))

    async def _latest(self, name: str, newer_than: int, inherited: bool) -> tuple[Any, ...]:
        newer_than = check_count("newer_than", newer_than, least=0)
        if newer_than >= 1 << 62:
            raise ValueError(f"newer_than={newer_than} is no version. Pass one that latest gave.")
        with self._waiting(f"weights {name!r:.100}"):
            await self._weights.wait(name, newer_than, bool(inherited))
        await self._outbox.wait_until_idle()
        return tuple(self._weights.newest(name))

    async def _status(self) -> dict[str, Any]:
        await self._outbox.wait_until_idle()
        return self._server_status()

    @contextlib.contextmanager
    def _waiting(self, what: str) -> Iterator[None]:
        self.waiting_for[what] += 1
        try:
            yield
        finally:
            self.waiting_for -= Counter([what])

    async def _explain(self, name: str | None) -> str:
        """Say what a table, or with None the weights, would keep a caller waiting for."""
        await self._outbox.wait_until_idle()
        return self._weights.describe() if name is None else self.table(name)._describe()

    def _check_size(self, buffer: ArrayBuffer, rows: int, max_bytes: int, batches: int = 1) -> None:
        if rows > MAX_BATCH_ROWS:
            raise ValueError(
                f"a batch of {rows} rows is over the limit of {MAX_BATCH_ROWS} for one call. "
                "Ask for smaller batches."
            )
        limit = min(check_count("max_message_bytes", max_bytes), self._settings.max_message_bytes)
        size = rows * _batch_row_bytes(buffer) + batches * _MESSAGE_OVERHEAD
        if size > limit:
            raise ValueError(
                f"a batch of {rows} rows takes about {size} bytes, but max_message_bytes is "
                f"{limit}. Ask for smaller batches, or raise it on the server and the client."
            )


def _pack(table: Table, batch: Batch) -> tuple[Any, ...]:
    ids = batch.ids if table._tag is None else table._tag.apply(batch.ids)
    return dict(batch), ids, batch.weights


def _own_ids(table: Table, ids: Any) -> Any:
    return ids if table._tag is None else table._tag.remove(ids)


def _batch_row_bytes(buffer: ArrayBuffer) -> int:
    schema = buffer.schema or {}
    size = schema_bytes(schema) + _ID_AND_WEIGHT_BYTES
    stack: int | None = getattr(buffer, "frame_stack", None)
    if stack and schema:
        size += 2 * (stack - 1) * schema_bytes(schema["obs"]) + 4  # stacks, and the discount
    return size
