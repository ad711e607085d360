"""The server's end of one client's use of one table: its chunks, its credit and its batches."""

import functools
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

import aionet
from aionet._internal import (
    CALL_SLOTS,
    ChannelSettings,
    Conversation,
    ProtocolError,
    check_count,
    unshared,
)
from rbcore._rows.portable import to_portable
from rbcore.service._protocol import (
    CALLER_ERRORS,
    MAX_BATCH_ROWS,
    MAX_GROUPS,
    chunk_cost,
    pack_error,
)
from rbcore.service._server.members import Join
from rbcore.service._table.access import Access, Use
from rbcore.service._table.changes import Count, SetSchema, Settle
from rbcore.service._table.draws import DRAWS, Draw, Drawn, GroupDraw, WindowDraw
from rbcore.service._table.gate import Gate
from rbcore.service._table.ids import ShardTag

_MOST_UNSETTLED = 2 * CALL_SLOTS  # the table keeps their batches
_MESSAGE_OVERHEAD = 1024
_ARRAYS_WITH_FRAMES = 5
_ONLY_ARRAYS = frozenset({np.ndarray})
_ID_AND_WEIGHT_BYTES = 17  # and a window's mask


class TablePort:
    """Adds to a client's `access` what only the network needs. Every argument is untrusted.

    Attributes:
        unsynced: by call, the size of each batch that may leave only once the journal is synced.
        is_closing: the server is about to close, and so makes no more batches.
    """

    def __init__(
        self,
        name: str,
        gate: Gate,
        member: Join,
        conversation: Conversation,
        settings: ChannelSettings,
        shard: int | None,
    ) -> None:
        self.name = name
        tag = gate.tag if shard is None else ShardTag(shard, gate.tag, gate.contents)
        self.access = Access(gate, member.identity, member.name, tag, self)
        self.open_draws = 0
        self.unsynced: dict[int, int] = {}
        self.is_closing = False
        self._gate, self._core, self._journal = gate, gate.contents.core, gate.contents.journal
        self._conversation, self._settings = conversation, settings
        self._feed = gate.new_feed(
            member.identity, member.owner, member.name, self._on_insert, self._on_reject
        )
        self._is_lasting = member.identity > 0 and self._journal is not None
        settles = self._is_lasting or (member.identity > 0 and gate.queue is not None)
        self._use = Use.CONFIRMED if settles and gate.consumes else Use.SPENT
        self._is_closed = False
        self._costs: deque[int] = deque()
        self._cost_received = self._cost_done = 0
        self._rows_received = self._rows_done = self._rows_rejected = self._rows_reported = 0

    @property
    def rows_inserted(self) -> int:
        return self._rows_done - self._rows_rejected

    @property
    def rows_waiting(self) -> int:
        return self._rows_received - self._rows_done

    @property
    def busy(self) -> bool:
        """No batch is made for a client that could not take it now."""
        conversation = self._conversation
        if self.is_closing or conversation.busy or not conversation.channel.connected:
            return True
        return bool(self.unsynced) and sum(self.unsynced.values()) >= self._settings.queue_bytes

    async def until_idle(self) -> None:
        while self.busy:
            await self._conversation.channel.progress.wait()

    async def open(self, schema: Any) -> dict[str, Any]:
        """Describe the table, which first takes `schema` if it has none."""
        if schema is not None and not self._core.checker.has_schema:
            await self.access.change(lambda: SetSchema(schema))
        self._check_readable()
        gate, queue = self._gate, self._gate.queue
        size = gate.contents.buffer.capacity if queue is None or not queue.size else queue.size
        return {
            "layout": self._core.description(),
            "window": self._settings.queue_bytes,
            "max_message_bytes": self._settings.max_message_bytes,
            "consumes": gate.consumes,
            "prefetchable": self._core.draws_at_random and not gate.consumes,
            "draw": True,
            "any_data": True,
            "queue": None if queue is None else {"size": size, "lease": queue.lease} | gate.facts(),
            "settles": self._use is Use.CONFIRMED,
            "written": gate.contents.written_by(self.access.author),
        }

    async def size(self) -> int:
        return self._gate.size

    def close(self) -> int:
        """Take no more of the client's rows, and return how many of them never went in."""
        rows, self._rows_received = self.rows_waiting, self._rows_done
        self._is_closed = True
        self._gate.withdraw(self._feed)
        return rows

    def let_go(self) -> None:
        """Break the cycle with `access`, which would pin the client's buffers."""
        self.access = Access(self._gate, self.access.author, self.access.name)

    # Writing

    def receive(self, count: int, arrays: list[Any]) -> None:
        """Take a chunk within the client's credit. Its rows are confirmed as they go in."""
        if self._cost_received - self._cost_done >= self._settings.queue_bytes:
            raise ProtocolError("it sent more rows than it had credit for")
        if not 0 < count < 1 << 32 or not _ONLY_ARRAYS.issuperset(map(type, arrays)):
            raise ProtocolError("it sent a malformed chunk")
        # The client may still change what is shared, so only the rows' own values may stay there.
        # A journal has to repeat which frames were found equal.
        relied_on = len(arrays) - (self._journal is None or len(arrays) != _ARRAYS_WITH_FRAMES)
        arrays = [*unshared(arrays[:relied_on]), *arrays[relied_on:]]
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
            self.access.check_journal()
            rows = self._core.checker.chunk(arrays)
            if len(rows) != count:
                raise ValueError(f"a chunk of {count} rows holds {len(rows)}.")
        except aionet.Error:
            self.refuse_unconfirmed()
        except CALLER_ERRORS as error:
            if self._is_lasting:  # after a restart, it could not tell which rows to send again
                self._conversation.channel.abort(f"its rows do not fit the table: {error}")
                return
            self._on_reject(error, count)
            self._confirm(count, cost)
        else:
            self._costs.append(cost)
            self._gate.offer(self._feed, rows)

    def refuse_unconfirmed(self) -> None:
        """The journal has failed. A client that knows it keeps its rows for the next server."""
        assert self._journal is not None
        assert self._journal.failure is not None
        if not self._is_lasting and (rows := self._rows_received - self._rows_reported):
            self._rows_rejected += rows
            self._rows_done = self._rows_reported = self._rows_received
            self._cost_done = self._cost_received
            self._report("rejected", self._rows_rejected, *pack_error(self._journal.failure))
            self._report("written", self._rows_done, self._cost_done)

    def _on_reject(self, error: Exception, count: int = 1) -> None:
        self._rows_rejected += count
        self._report("rejected", self._rows_rejected, *pack_error(error))

    def _on_insert(self, first_id: int, count: int, finished: bool) -> None:
        if count:
            self._confirm(count, self._costs.popleft() if finished else 0)

    def _confirm(self, count: int, cost: int) -> None:
        self._rows_done += count
        self._cost_done += cost
        if self._journal is None:
            self._report("written", self._rows_done, self._cost_done)
        else:
            totals = self._rows_done, self._cost_done
            self._journal.after_sync(functools.partial(self._report_synced, *totals))

    def _report_synced(self, rows: int, cost: int) -> None:
        if not (self._gate.has_failed or self._is_closed):
            self._rows_reported = rows
            self._report("written", rows, cost)

    def _report(self, kind: str, *totals: Any) -> None:
        self._conversation.report((kind, self.name), (kind, self.name, *totals))

    # Reading

    async def get(self, ids: Any, max_bytes: int) -> tuple[Any, ...]:
        return await self._read(self.access.get, ids, max_bytes)

    async def as_added(self, ids: Any, max_bytes: int) -> tuple[Any, ...]:
        return await self._read(self.access.as_added, ids, max_bytes)

    async def ids(self) -> Any:
        held = await self.access.ids()
        if self._journal is not None and self.access.shows_unsynced(held):
            await self._journal.sync()  # or else a crash could give one of them to another row
        return held

    async def priorities(self, ids: Any) -> Any:
        return await self.access.priorities(ids)

    async def _read(
        self, read: Callable[[Any, int], Awaitable[tuple[Any, ...]]], ids: Any, max_bytes: int
    ) -> tuple[Any, ...]:
        self._check_readable()
        self._check_size(np.size(ids), max_bytes)
        try:
            columns, *rest = await read(ids, self._room_for_values(np.size(ids), max_bytes))
        except OverflowError as error:
            raise self._too_large(error, max_bytes) from None
        return to_portable(columns), *rest

    def _check_readable(self) -> None:
        if self.access.author <= 0 and (self._core.checker.late or not self._core.checker.is_plain):
            raise ValueError(
                f"table {self.name!r} has fields that this client's release cannot read, such as "
                "ones of variable length, text or bfloat16. Upgrade the client."
            )

    def _room_for_values(self, rows: int, max_bytes: int, batches: int = 1) -> int:
        limit = min(max_bytes, self._settings.max_message_bytes) - batches * _MESSAGE_OVERHEAD
        return limit - rows * (self._core.batch_row_bytes + _ID_AND_WEIGHT_BYTES)

    def _too_large(self, error: OverflowError, max_bytes: int) -> ValueError:
        return ValueError(
            f"the variable fields of this batch take {error} bytes or more, but max_message_bytes "
            f"is {min(max_bytes, self._settings.max_message_bytes)}. Ask for smaller batches, or "
            "raise it on the server and the client."
        )

    def draw(
        self, operation: str, args: tuple[Any, ...], wait: bool, max_bytes: int, *, call: int
    ) -> Awaitable[list[Drawn] | None]:
        """Draw with masses, from which the client gets the table's own weights for any beta."""
        return self._draw(DRAWS[operation].of(*args), self._use, call, wait, max_bytes)

    def take(
        self, count: int, max_bytes: int, max_tokens: Any = None, missing: Any = None, *, call: int
    ) -> Awaitable[list[Drawn] | None]:
        draw = self._gate.as_take(count, max_tokens, missing)
        return self._draw(draw, Use.TAKEN, call, True, max_bytes)

    async def reserve(self, count: int, *, call: int) -> bool:
        await self.access.reserve(count, call=call)
        return True

    async def ticket(self) -> int:
        return next(self._gate.tickets)

    async def offer(self, *request: Any) -> tuple[int, float]:
        return await self.access.offer(self._offered(*request))

    async def await_offer(self, *request: Any) -> bool:
        self.open_draws += 1
        try:
            await self.access.await_offer(self._offered(*request))
        finally:
            self.open_draws -= 1
        return True

    def _offered(self, operation: str, options: tuple[Any, ...], count: int, least: int) -> Draw:
        """Refuse it, if not even `least` could ever be drawn."""
        make: Any = self._gate.as_take if operation == "take" else DRAWS[operation].of
        if operation == "take":
            self.access.check_queue("take")
        self._gate.check_draw(make(least, *options))
        draw: Draw = make(check_count("batch_size", count, most=MAX_BATCH_ROWS), *options)
        return draw

    async def settle(self, draw_call: int, delivered: bool) -> None:
        """Out of turn, since it must not wait behind a draw that waits for it."""
        settle = Settle(check_count("call", draw_call, least=0, most=1 << 62), bool(delivered))
        await self._gate.until_resumed()
        self._gate.apply(settle, self.access.author)

    async def recall(self, draw_call: int) -> list[Drawn] | None:
        """Return what an earlier server drew for this call, if it did."""
        account = self._gate.contents.accounts.get(self.access.author)
        batch = None if account is None else account.batches.get(draw_call)
        return None if batch is None else [tuple(drawn) for drawn in batch]

    async def refund(self, rows: int) -> None:
        """Take back the count of prefetched rows that the client has dropped."""
        rows = min(check_count("rows", rows), self.access.rows_sampled)
        if not self._gate.consumes:
            self.access.rows_sampled -= rows
            self._gate.apply_soon(Count(-rows), self.access.author)

    async def draw_with_weights(
        self, operation: str, args: tuple[Any, ...], wait: bool, max_bytes: int, *, call: int
    ) -> Any:
        """Draw for a client that lacks `draw`, and raises the weights to its own beta."""
        draw = DRAWS[operation].of(*args)
        if not (drawn := await self._draw(draw, Use.SPENT, call, wait, max_bytes)):
            return None
        batches = draw.batches(drawn, 1.0)
        packed = [(dict(batch), batch.ids, batch.weights) for batch in batches]
        if isinstance(draw, GroupDraw):
            return packed
        return (*packed[0], batches[0].mask) if isinstance(draw, WindowDraw) else packed[0]

    async def _draw(
        self, draw: Draw, use: Use, call: int, wait: bool, max_bytes: int
    ) -> list[Drawn] | None:
        def choose() -> list[Drawn]:
            # It may have had no schema before.
            is_checked = self._core.batch_row_bytes == row_bytes
            most = allowed if is_checked else self._check_size(draw.size, max_bytes)
            is_plain = self._core.checker.is_plain
            if is_plain and not isinstance(draw, GroupDraw):
                return draw.choose(self._core)
            self._check_readable()
            batches = draw.count if isinstance(draw, GroupDraw) else 1
            room = self._room_for_values(draw.size, max_bytes, batches)
            try:
                if isinstance(draw, GroupDraw):
                    drawn = self._core.sample_groups(
                        draw.count, draw.by, draw.replace, most, most_bytes=room
                    )
                else:
                    drawn = draw.choose(self._core, room)
            except OverflowError as error:
                if isinstance(error.args[0], int):
                    raise self._too_large(error, max_bytes) from None
                self._check_size(most + 1, max_bytes, at_least=True)
                raise
            self._check_size(len(draw.ids_in(drawn)), max_bytes, batches)
            return [
                (to_portable(columns), ids, masses, mask) for columns, ids, masses, mask in drawn
            ]

        if isinstance(draw, GroupDraw) and draw.count > MAX_GROUPS:
            raise ValueError(
                f"{draw.count} groups are over the limit of {MAX_GROUPS} for one call. "
                "Ask for fewer."
            )
        account = self._gate.contents.accounts.get(self.access.author)
        if account is not None and len(account.batches) >= _MOST_UNSETTLED:
            raise ValueError(f"{_MOST_UNSETTLED} of this client's draws are not settled. Do that.")
        allowed, row_bytes = self._check_size(draw.size, max_bytes), self._core.batch_row_bytes
        self.open_draws += 1
        try:
            drawn = await self.access.draw(draw, use, call=call, wait=wait, choose=choose)
        finally:
            self.open_draws -= 1
        if drawn and self._journal is not None:
            ids = draw.ids_in(drawn)
            if self._gate.consumes or self.access.shows_unsynced(ids):
                self.unsynced[call] = len(ids) * self._core.batch_row_bytes
        return drawn or None

    def _check_size(
        self, rows: int, max_bytes: int, batches: int = 1, *, at_least: bool = False
    ) -> int:
        """Refuse a batch that is too large, and return the most rows that one may have."""
        more = " or more" if at_least else ""
        if rows > MAX_BATCH_ROWS:
            raise ValueError(
                f"a batch of {rows}{more} rows is over the limit of {MAX_BATCH_ROWS} for one call. "
                "Ask for smaller batches."
            )
        limit = min(check_count("max_message_bytes", max_bytes), self._settings.max_message_bytes)
        row_bytes = self._core.batch_row_bytes + _ID_AND_WEIGHT_BYTES
        size = rows * row_bytes + batches * _MESSAGE_OVERHEAD
        if size > limit:
            raise ValueError(
                f"a batch of {rows}{more} rows takes about {size} bytes, but max_message_bytes is "
                f"{limit}. Ask for smaller batches, or raise it on the server and the client."
            )
        return min(MAX_BATCH_ROWS, (limit - _MESSAGE_OVERHEAD) // row_bytes)
