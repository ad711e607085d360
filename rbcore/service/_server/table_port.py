"""The server's end of one client's use of one table: its chunks, its credit and its batches."""

import secrets
from collections import deque
from typing import Any

import numpy as np

from aionet._internal import ChannelSettings, Conversation, ProtocolError, check_count
from rbcore.service._protocol import (
    CALLER_ERRORS,
    MAX_BATCH_ROWS,
    MAX_GROUPS,
    chunk_cost,
    pack_error,
)
from rbcore.service._table.access import Access
from rbcore.service._table.changes import SetSchema
from rbcore.service._table.draws import DRAWS, Draw, Drawn, GroupDraw, WindowDraw
from rbcore.service._table.gate import Feed, Gate

_MESSAGE_OVERHEAD = 1024
_ID_AND_WEIGHT_BYTES = 17  # and a window's mask


class TablePort:
    """Adds to a client's `access` what only the network needs. Every argument is untrusted."""

    def __init__(
        self, name: str, gate: Gate, conversation: Conversation, settings: ChannelSettings
    ) -> None:
        self.name = name
        self.access = Access(gate, conversation.channel.name, gate.tag, conversation)
        self.open_draws = 0
        self._gate, self._core = gate, gate.contents.core
        self._conversation, self._settings = conversation, settings
        self._feed: Feed | None = None  # until the first chunk
        self._is_closed = False
        self._costs: deque[int] = deque()
        self._cost_received = self._cost_done = 0
        self._rows_received = self._rows_done = self._rows_rejected = 0

    @property
    def rows_inserted(self) -> int:
        return self._rows_done - self._rows_rejected

    @property
    def rows_waiting(self) -> int:
        return self._rows_received - self._rows_done

    async def open(self, schema: Any) -> dict[str, Any]:
        """Describe the table, which first takes `schema` if it has none."""
        if schema is not None and not self._core.checker.has_schema:
            await self.access.change(SetSchema(schema))
        consumes = self._gate.contents.buffer.max_uses is not None
        return {
            "layout": self._core.description(),
            "window": self._settings.queue_bytes,
            "max_message_bytes": self._settings.max_message_bytes,
            "consumes": consumes,
            "prefetchable": self._core.draws_at_random and not consumes,
            "draw": True,
        }

    async def size(self) -> int:
        return self._gate.size

    def close(self) -> int:
        """End the client's streams, and return how many of its rows never went in."""
        rows, self._rows_received = self.rows_waiting, self._rows_done
        self._is_closed = True
        if self._feed is not None:
            self._gate.end_streams(self._feed)
            self._feed = None
        return rows

    # Writing

    def receive(self, count: int, arrays: list[Any]) -> None:
        """Take a chunk within the client's credit. Its rows are confirmed as they go in."""
        if self._cost_received - self._cost_done >= self._settings.queue_bytes:
            raise ProtocolError("it sent more rows than it had credit for")
        if not 0 < count < 1 << 32 or not all(isinstance(each, np.ndarray) for each in arrays):
            raise ProtocolError("it sent a malformed chunk")
        cost = chunk_cost(arrays)
        self._cost_received += cost
        self._rows_received += count
        if self.access.is_free:
            self._offer(count, cost, arrays)
        else:
            in_order = self.access.in_order(lambda: self._offer(count, cost, arrays))
            self._conversation.tasks.start(in_order)

    def _offer(self, count: int, cost: int, arrays: list[Any]) -> None:
        if self._is_closed:
            return
        try:
            rows = self._core.checker.chunk(arrays)
            if len(rows) != count:
                raise ValueError(f"a chunk of {count} rows holds {len(rows)}.")
        except CALLER_ERRORS as error:
            self._rows_rejected += count
            self._report("rejected", self._rows_rejected, *pack_error(error))
            self._confirm(count, cost)
            return
        if self._feed is None:
            # Random, so that it also differs from the owners in a buffer loaded from a file.
            self._feed = Feed(1 + secrets.randbits(62), self.access.name, self._on_insert)
        self._costs.append(cost)
        self._gate.offer(self._feed, rows)

    def _on_insert(self, first_id: int, count: int, finished: bool) -> None:
        self._confirm(count, self._costs.popleft() if finished else 0)

    def _confirm(self, count: int, cost: int) -> None:
        self._rows_done += count
        self._cost_done += cost
        self._report("written", self._rows_done, self._cost_done)

    def _report(self, kind: str, *totals: Any) -> None:
        self._conversation.report((kind, self.name), (kind, self.name, *totals))

    # Reading

    async def get(self, ids: Any, max_bytes: int) -> tuple[Any, ...]:
        self._check_size(np.size(ids), max_bytes)
        return await self.access.get(ids)

    async def draw(
        self, operation: str, args: tuple[Any, ...], wait: bool, max_bytes: int
    ) -> list[Drawn] | None:
        """Draw with masses, from which the client gets the table's own weights for any beta."""
        return await self._draw(DRAWS[operation].of(*args), wait, max_bytes) or None

    async def draw_with_weights(
        self, operation: str, args: tuple[Any, ...], wait: bool, max_bytes: int
    ) -> Any:
        """Draw for a client that lacks `draw`, and raises the weights to its own beta."""
        draw = DRAWS[operation].of(*args)
        if not (drawn := await self._draw(draw, wait, max_bytes)):
            return None
        batches = draw.batches(drawn, 1.0)
        packed = [(dict(batch), batch.ids, batch.weights) for batch in batches]
        if isinstance(draw, GroupDraw):
            return packed
        return (*packed[0], batches[0].mask) if isinstance(draw, WindowDraw) else packed[0]

    async def _draw(self, draw: Draw, wait: bool, max_bytes: int) -> list[Drawn]:
        def choose() -> list[Drawn]:
            self._check_size(draw.rows, max_bytes)  # the table may have had no schema before
            if not isinstance(draw, GroupDraw):
                return draw.choose(self._core)
            self._check_groups(draw, max_bytes)
            groups = draw.choose(self._core)
            self._check_size(len(draw.ids_in(groups)), max_bytes, draw.count)
            return groups

        if isinstance(draw, GroupDraw) and draw.count > MAX_GROUPS:
            raise ValueError(
                f"{draw.count} groups are over the limit of {MAX_GROUPS} for one call. "
                "Ask for fewer."
            )
        self._check_size(draw.rows, max_bytes)
        self.open_draws += 1
        try:
            return await self.access.draw(draw, wait=wait, choose=choose)
        finally:
            self.open_draws -= 1

    def _check_groups(self, draw: GroupDraw, max_bytes: int) -> None:
        """A group's size is known only once it is drawn, so judge a large draw by one group."""
        if draw.replace and draw.count * self._gate.size > 4 * MAX_BATCH_ROWS:
            ((_, typical, _, _),) = self._core.sample_groups(1, draw.by, True)
            if draw.count * len(typical) > 4 * MAX_BATCH_ROWS:
                self._check_size(draw.count * len(typical), max_bytes)

    def _check_size(self, rows: int, max_bytes: int, batches: int = 1) -> None:
        if rows > MAX_BATCH_ROWS:
            raise ValueError(
                f"a batch of {rows} rows is over the limit of {MAX_BATCH_ROWS} for one call. "
                "Ask for smaller batches."
            )
        limit = min(check_count("max_message_bytes", max_bytes), self._settings.max_message_bytes)
        row_bytes = self._core.batch_row_bytes + _ID_AND_WEIGHT_BYTES
        size = rows * row_bytes + batches * _MESSAGE_OVERHEAD
        if size > limit:
            raise ValueError(
                f"a batch of {rows} rows takes about {size} bytes, but max_message_bytes is "
                f"{limit}. Ask for smaller batches, or raise it on the server and the client."
            )
