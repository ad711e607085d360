"""The client's end of writing to one table: gathers rows into chunks, and sends them on credit."""

import asyncio
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rbcore._rows.chunks import ChunkBuilder
from rbcore._rows.schema import Rows
from rbcore.service._client.connection import Connection, Wait
from rbcore.service._protocol import unpack_error

LINGER = 0.004  # seconds between part-filled chunks
_CHUNK_BYTES = 2 << 20
_ROW_OVERHEAD = 32  # a chunk's bookkeeping for one row, at most
_MESSAGE_OVERHEAD = 512


class Loss(NamedTuple):
    """What a restart did to one writer's rows."""

    unconfirmed: int
    rolled_back: int  # confirmed, and missing
    missing: int  # confirmed or not. With a server that cannot say, the unconfirmed ones.


class Writer:
    """Rows go straight into `builder`, unless `stalled`. Call `advance` once it holds `mark` rows.

    `stalled` and `mark` are all that the client's `add` reads for most rows.
    """

    def __init__(
        self,
        table: str,
        info: dict[str, Any],
        connection: Connection,
        max_pending: int,
        max_bytes: int,
    ) -> None:
        most = min(max_bytes, info["max_message_bytes"]) - _MESSAGE_OVERHEAD - _ROW_OVERHEAD
        # A row of any length joins a chunk that has up to half of that.
        self.builder = ChunkBuilder(info["layout"] | {"message_bytes": most // 2}, self._draft)
        self._varies = self.builder.has_variable
        self.mark = 1
        self.stalled = False
        self.schema = info["layout"]["schema"]
        self.rows_sealed = 0
        self.rows_done = 0  # confirmed, rejected or in doubt
        self.must_yield = connection.must_yield
        self._table = table
        self._connection = connection
        self._max_pending = max_pending
        self._max_bytes = max_bytes
        self._lane = connection.lane(table)
        self._lane.on_sent = self.refresh
        self._rows_before_session = 0
        self._kept_before_session: int | None = info.get("written")  # by the server's own count
        self._rejected_before_session = 0
        self._rows_rejected = 0
        self._rows_reported = 0
        self._rejection: Exception | None = None
        self._last_sealed = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = False
        self._loop = asyncio.get_running_loop()
        self._woken = False
        self._limit = 0  # how many rows `builder` may hold
        self._fit_to_server(info)

    def _fit_to_server(self, info: dict[str, Any]) -> None:
        window = self._lane.window = info["window"]
        table, max_pending = self._table, self._max_pending
        row_bytes = self.builder.row_bytes + _ROW_OVERHEAD
        limit = min(self._max_bytes, info["max_message_bytes"])
        if row_bytes + _MESSAGE_OVERHEAD > limit:
            raise ValueError(
                f"a row of table {table!r} takes about {row_bytes + _MESSAGE_OVERHEAD} bytes to "
                f"send, but max_message_bytes is {limit}. Raise it on the server and the client."
            )
        # Half the allowance, so that one chunk fills while another travels.
        chunk_bytes = min(_CHUNK_BYTES, limit - _MESSAGE_OVERHEAD, window // 2)
        self._chunk_rows = max(1, min(max_pending // 2, chunk_bytes // row_bytes))
        self._chunk_bytes = min(chunk_bytes, limit // 4)  # for rows whose sizes vary
        # The most that `extend` copies at once.
        self._piece_rows = max(1, min(max_pending, window // row_bytes))

    def _draft(self, shape: tuple[int, int]) -> NDArray[np.uint8] | None:
        segment = self._connection.caller.conversation.channel.outbox.segment
        return None if segment is None else segment.draft(shape, np.dtype(np.uint8))

    @property
    def pending(self) -> int:
        """The rows that have been accepted from the caller, and not confirmed by the server."""
        return self.rows_sealed + len(self.builder) - self.rows_done

    @property
    def _room(self) -> int:
        """How many more rows may be accepted now."""
        # Chunks that wait for a broken connection may use the credit that they will get.
        lane = self._lane
        if lane.cost_waiting and lane.cost_sent - lane.cost_done + lane.cost_waiting >= lane.window:
            return 0
        return self._max_pending - self.rows_sealed - len(self.builder) + self.rows_done

    async def wait_for_room(self, rows: int, wait: Wait) -> None:
        """Return, with no suspension since, when that many rows may be accepted."""
        await self._connection.pace()
        if self._room < rows:
            if len(self.builder) == self.pending:
                self.seal()  # no confirmation is coming that could make room
            await self._connection.until(
                lambda: self._room >= rows or self._is_refused, self._connection.reported, wait
            )
            self._connection.pacer.reset()
        self.raise_rejection()
        self._check_refusal()
        self._connection.caller.check()

    async def extend(
        self, rows: Rows, timeout: float | None, progress: list[int] | None = None
    ) -> None:
        """Accept all of `rows` at once if they can ever fit, and otherwise chunk by chunk.

        `progress` holds how many of them have been accepted, by this writer or an earlier one.
        """
        total = len(rows)
        piece = total if total <= self._piece_rows else self._chunk_rows
        taken = 0 if progress is None else progress[0]
        wait = None
        while taken < total:
            stop = min(total, taken + piece)
            if self._varies:
                stop = max(taken + 1, self.builder.end_within(rows, taken, stop, self._lane.window))
            is_held = self.stalled or self._room < stop - taken
            if is_held or (self._connection.pacer.due() and self.must_yield()):
                wait = wait or Wait("", self._table, timeout)
                wait.operation = f"writing to table {self._table!r} ({taken} of {total} rows taken)"
                if progress is not None:
                    progress[0] = taken
                await self.wait_for_room(stop - taken, wait)
            while taken < stop:
                end = min(stop, taken + self._chunk_rows - len(self.builder))
                if self._varies:
                    room = self._chunk_bytes - self.builder.nbytes
                    end = min(end, taken + 1 + room // (self.builder.row_bytes + _ROW_OVERHEAD))
                    end = max(taken + 1, self.builder.end_within(rows, taken, end, room // 2))
                self.builder.extend(rows, taken, end)
                self.advance()
                taken = end

    def admit_from_thread(self, rows: int = 1) -> bool:
        """Whether a thread that keeps the loop still may put that many rows in `builder`.

        If so, the loop will send them. Rows that fill a chunk or the allowance are the loop's job.
        """
        if self.stalled or len(self.builder) + rows >= self._limit:
            return False
        if self._varies and (rows > 1 or self._is_heavy):
            return False
        if self._timer is None and not self._woken:
            self._loop.call_soon_threadsafe(self._on_wake)
            self._woken = True
        return True

    async def wait_until_done(self, target: int, wait: Wait) -> None:
        """Return once the server has dealt with the first `target` rows."""
        wait.table = self._table
        wait.operation = f"flushing {target - self.rows_done} rows to table {self._table!r}"
        connection = self._connection
        await connection.until(
            lambda: self.rows_done >= target or connection.refusal is not None,
            connection.reported,
            wait,
        )
        if self.rows_done < target:
            self._check_refusal()

    @property
    def _is_refused(self) -> bool:
        return self._rejection is not None or self._connection.refusal is not None

    def _check_refusal(self) -> None:
        if self._connection.refusal is not None:
            raise self._connection.refusal.with_traceback(None)

    def advance(self) -> None:
        """Send the gathered rows if they are enough or are due, or else see that they will be."""
        held = len(self.builder)
        if held >= self._chunk_rows or (
            held and ((self._varies and self._is_heavy) or self._is_due())
        ):
            self.seal()
            return
        if held and self._timer is None and not self._stopped:
            self._timer = self._loop.call_later(LINGER, self._on_timer)
        self.refresh()

    @property
    def _is_heavy(self) -> bool:
        return self.builder.nbytes >= self._chunk_bytes // 2

    def _is_due(self) -> bool:
        now, tempo = time.monotonic(), self._connection.tempo
        return now - self._last_sealed >= LINGER and tempo.allows_early_chunk(now, LINGER)

    def seal(self) -> None:
        """Make a chunk of the gathered rows, which leaves as soon as there is credit."""
        if held := len(self.builder):
            self.rows_sealed += held
            self._last_sealed = time.monotonic()
            self._lane.add_chunk(held, self.builder.take())
            if self._lane.cost_waiting:  # or else the lane has called it
                self.refresh()

    def confirm(self, rows_done: int, cost_done: int) -> None:
        self.rows_done = self._rows_before_session + rows_done
        self._lane.confirm(self.rows_done, cost_done)
        self.refresh()

    def reject(self, rows_rejected: int, kind: str, text: str) -> None:
        self._rows_rejected = self._rejected_before_session + rows_rejected
        self._rejection = self._rejection or unpack_error(kind, text)
        self.refresh()

    def raise_rejection(self) -> None:
        """Raise, once, the server's error about rows that were accepted earlier."""
        if (error := self._rejection) is not None:
            rows = self._rows_rejected - self._rows_reported
            error.add_note(f"Table {self._table!r} rejected {rows} rows from earlier calls.")
            self._rows_reported = self._rows_rejected
            self._rejection = None
            self.refresh()
            raise error

    def rows_kept(self, info: dict[str, Any]) -> int | None:
        """How many of the rows sent a new server has, unless it lacks any that were confirmed."""
        if self._kept_before_session is None or "written" not in info:
            return None
        kept: int = self._rows_before_session + info["written"] - self._kept_before_session
        return kept if self.rows_done <= kept <= self._lane.rows_sent else None

    def restart(self, info: dict[str, Any]) -> Loss:
        """Go on with a new server, from the rows that the lane counts as sent.

        Those that were not confirmed are never sent again, because its snapshot may hold them.
        """
        self.seal()
        self._fit_to_server(info)
        unconfirmed = self._lane.rows_sent - self.rows_done
        loss = Loss(unconfirmed, 0, unconfirmed)
        if self._kept_before_session is not None and "written" in info:
            rejected = self._rows_rejected - self._rejected_before_session
            if "group_size" in (info.get("queue") or ()):
                rejected = 0  # A `RolloutQueue` counts them as written.
            confirmed = self.rows_done - self._rows_before_session - rejected
            short = self._kept_before_session + confirmed - info["written"]
            loss = Loss(unconfirmed, max(short, 0), max(short + unconfirmed, 0))
        self.rows_done = self._rows_before_session = self._lane.rows_sent
        self._kept_before_session = info.get("written")
        self._rejected_before_session = self._rows_rejected
        return loss

    def stop(self) -> None:
        """Take no more rows: the session is over."""
        self._stopped = True
        if self._timer is not None:
            self._timer.cancel()
        self.refresh()

    def _on_wake(self) -> None:
        self._woken = False
        self.advance()

    def _on_timer(self) -> None:
        self._timer = None
        self.mark = 1
        self.seal()

    def refresh(self) -> None:
        """Bring `stalled` and `mark` up to date."""
        room = self._room
        self.stalled = room <= 0 or self._stopped or self._is_refused
        self._limit = min(self._chunk_rows, len(self.builder) + room)
        # Without a timer, the very next row has to start one.
        self.mark = 1 if self._timer is None or self._varies else self._limit
