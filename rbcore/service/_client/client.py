"""Writes to, samples from and reads weights from a replay server."""

import contextlib
from collections.abc import Mapping
from ssl import SSLContext
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

import aionet
from aionet._channels.dialer import Dialer
from aionet._log import get_logger
from aionet._session.pacer import Pacer
from aionet._settings import CONNECT_TIMEOUT, MAX_MESSAGE_BYTES, PEER_TIMEOUT, QUEUE_BYTES, Settings
from aionet._tasks import Tasks
from rbcore import Batch
from rbcore._rows.chunks import ChunkBuilder
from rbcore._rows.fields import infer_schema
from rbcore.service._checks import check_amount, check_count, check_name
from rbcore.service._client.connection import Connection, Wait
from rbcore.service._client.reader import Reader
from rbcore.service._client.rejoin import final_loss, redial, reopen
from rbcore.service._client.writer import Writer
from rbcore.service._protocol import SERVICE, Message
from rbcore.service._trees import map_columns
from rbcore.service._weights import Published, thaw

_log = get_logger(__name__)

_NOT_OPEN = "this ReplayClient is not open. Use it inside `async with ReplayClient(...)`."

_Write = tuple[Mapping[str, Any], Any, Any]  # a row or columns, their priorities, their streams


class ReplayClient:
    """A connection to a `ReplayServer`, for an `async with` block. Tasks may share it.

    Leaving the block normally flushes. That raises `TimeoutError` if the server takes no row for
    `peer_timeout` seconds. Leaving with an exception drops the unconfirmed rows, and the server
    reports the client as lost.

    If the server closes or dies, and another listens at its address within `peer_timeout`, the
    client carries on there, and so do its open calls. Rows that were sent and not confirmed are
    logged and never sent again, and the next `flush` reports them.

    Every call raises what the buffer's call of the same name raises, and also:
        KeyError: the server has no such table.
        TimeoutError: `timeout` seconds passed. The server then gets up to half a second to say
            why, so `timeout=0` asks for what can be done without waiting for anyone else.
        aionet.PeerLost: there has been no server within reach for `peer_timeout`.

    Args:
        address: the server's `address`.
        name: what the server calls this client. No two live clients may share one.
        max_pending_rows: how many rows may be unconfirmed for each table before writing waits.
        prefetch: how many batches to draw ahead, once `sample` repeats a batch size. They count
            as drawn, and do not reflect later changes by others. Only `Uniform` and `Prioritized`
            tables without `max_uses` are prefetched, and not by a client that writes to them.
        queue_bytes, max_message_bytes, connect_timeout, peer_timeout, token, ssl: as for
            `aionet.Sender`.
    """

    def __init__(
        self,
        address: str,
        *,
        name: str | None = None,
        max_pending_rows: int = 8192,
        prefetch: int = 2,
        queue_bytes: int = QUEUE_BYTES,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        connect_timeout: float = CONNECT_TIMEOUT,
        peer_timeout: float = PEER_TIMEOUT,
        token: str | None = None,
        ssl: SSLContext | None = None,
    ) -> None:
        self._address = address
        self._name = name
        self._max_pending_rows = check_count("max_pending_rows", max_pending_rows)
        self._prefetch = check_count("prefetch", prefetch, least=0)
        self._settings = Settings(
            queue_bytes=queue_bytes,
            max_message_bytes=max_message_bytes,
            connect_timeout=connect_timeout,
            peer_timeout=peer_timeout,
            token=token,
            ssl=ssl,
        )
        self._dialer = Dialer(address, self._settings, service=SERVICE, name=name)
        self._entered = False
        self._open: Connection | None = None
        self._writers: dict[str, Writer] = {}
        self._readers: dict[str, Reader] = {}
        self._weights_seen: dict[str, bool] = {}  # by name: whether last from a lost session
        self._tasks = Tasks()
        self._pacer = Pacer()

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a ReplayClient connects once. Make a new one.")
        self._entered = True
        channel = await self._dialer.open()
        self._open = Connection(channel, self._address, self._pacer, self._report, self._resume)
        self._tasks.spawn(self._stay_in_session(self._open))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                await self._drain()
        except BaseException as failure:
            error = failure
            raise
        finally:
            await self._close(error)

    async def add(
        self,
        table: str,
        row: Mapping[str, Any],
        *,
        priority: float | None = None,
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Check and copy one row, which reaches the table within a few milliseconds.

        It waits only while `max_pending_rows` are unconfirmed, but lets other tasks run at least
        once a millisecond. A `stream` is this client's own, and ends when the client does.

        If it raises or is cancelled, the row was not taken.
        """
        writer = self._writers.get(table)
        if writer is None or writer.stalled or self._pacer.due():
            writer = await self._prepare_to_add(table, (row, priority, stream), timeout)
        if writer.builder.add(row, priority, stream) >= writer.mark:
            writer.advance()

    async def extend(
        self,
        table: str,
        columns: Mapping[str, Any],
        *,
        priorities: ArrayLike | None = None,
        stream: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """Check all the rows, and copy them as `add` would. A bad one stops them all.

        If it is cancelled or times out, no row was taken, unless there were more than
        `max_pending_rows` or than fit the server's `queue_bytes`. Those are taken in pieces,
        and a time-out says how many were.
        """
        writer = self._writers.get(table)
        if writer is None:
            wait = Wait(f"writing to table {table!r}", table, timeout)
            writer = await self._open_writer(table, (columns, priorities, stream), True, wait)
        if writer is not None:
            await writer.extend(writer.builder.prepare(columns, priorities, stream), timeout)

    async def flush(self, *, timeout: float | None = None) -> None:
        """Return once the rows written so far are in their tables.

        It raises the error of any row that the server rejected. Cancelling it loses nothing.

        Raises:
            ConnectionResetError: the server was restarted, and had not confirmed some rows. It is
                raised once for those rows, after all the others are in; the client carries on.
        """
        await self._begin(alive=False)
        wait = Wait("", None, timeout)
        writers = list(self._writers.values())
        reported = sum(writer.doubts_reported for writer in writers)
        for writer, target in [(each, each.rows_accepted) for each in writers]:
            await writer.wait_until_done(target, wait)
        for writer in self._writers.values():
            writer.raise_rejection()
        if rows := sum(writer.rows_in_doubt for writer in writers) - reported:
            for writer in writers:
                writer.doubts_reported = writer.rows_in_doubt
            raise ConnectionResetError(
                f"the server at {self._address} was lost before it confirmed {rows} rows, which "
                "may be missing. They were not sent again. All other rows were confirmed, and "
                "this client has a new session."
            )

    async def sample(
        self,
        table: str,
        batch_size: int,
        *,
        beta: float = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> Batch:
        """Draw a batch, once the limiter allows it and the table has the rows.

        If it is cancelled or times out after the batch was drawn, the next call gets those rows.

        Raises:
            ValueError: the batch could never be allowed, or has over 2**20 rows, or is larger
                than `max_message_bytes`.
        """
        size = check_count("batch_size", batch_size)
        beta = check_amount("beta", beta)
        wait = Wait(f"sampling {size} rows from table {table!r}", table, timeout)
        await self._begin()
        reader = self._readers.get(table) or await self._open_reader(table, wait)
        return await reader.sample(size, beta, bool(replace), wait)

    async def sample_windows(
        self,
        table: str,
        batch_size: int,
        *,
        length: int,
        by: str | tuple[str, ...],
        pad: bool = False,
        beta: float = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> Batch:
        """Draw windows of consecutive rows, each from one writer's group.

        It waits as `sample` does. If it is cancelled or times out after the draw, the next call
        with the same arguments gets the result.
        """
        size, length = check_count("batch_size", batch_size), check_count("length", length)
        args = (size, length, _check_key(by), bool(pad), bool(replace))
        beta = check_amount("beta", beta)
        wait = Wait(f"sampling {size} windows from table {table!r}", table, timeout)
        await self._begin()
        reader = self._readers.get(table) or await self._open_reader(table, wait)
        return await reader.sample_windows(args, beta, wait)

    async def sample_groups(
        self,
        table: str,
        count: int,
        *,
        by: str | tuple[str, ...],
        beta: float = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> list[Batch]:
        """Draw whole groups, each of one writer's rows.

        It waits as `sample` does. If it is cancelled or times out after the draw, the next call
        with the same arguments gets the result.
        """
        args = (check_count("count", count), _check_key(by), bool(replace))
        beta = check_amount("beta", beta)
        wait = Wait(f"sampling {count} groups from table {table!r}", table, timeout)
        await self._begin()
        reader = self._readers.get(table) or await self._open_reader(table, wait)
        return await reader.sample_groups(args, beta, wait)

    async def update_priorities(
        self, table: str, ids: ArrayLike, priorities: ArrayLike, *, timeout: float | None = None
    ) -> None:
        """Set the priorities of these rows. If cancelled, it does all of it or nothing."""
        ids, priorities = _copy(ids), _copy(priorities)
        await self._call("update_priorities", table, timeout, ids, priorities)
        if not priorities.all():
            self._discard_prefetched(table, ids.ravel()[np.resize(priorities == 0, ids.size)])

    async def get(self, table: str, ids: ArrayLike, *, timeout: float | None = None) -> Batch:
        """Return these rows, which do not count as drawn. Cancelling it changes nothing."""
        limit = self._settings.max_message_bytes
        return Batch(*await self._call("get", table, timeout, _copy(ids), limit))

    async def update(
        self,
        table: str,
        ids: ArrayLike,
        columns: Mapping[str, Any],
        *,
        timeout: float | None = None,
    ) -> None:
        """Overwrite fields of these rows. If cancelled, it does all of it or nothing."""
        ids = _copy(ids)
        await self._call("update", table, timeout, ids, map_columns(_copy, columns))
        self._discard_prefetched(table, ids)

    async def delete(self, table: str, ids: ArrayLike, *, timeout: float | None = None) -> None:
        """Remove these rows. If cancelled, it does all of it or nothing."""
        ids = _copy(ids)
        await self._call("delete", table, timeout, ids)
        self._discard_prefetched(table, ids)

    async def clear(self, table: str, *, timeout: float | None = None) -> None:
        """Remove every row that the table holds. If cancelled, it does all of it or nothing."""
        await self._call("clear", table, timeout)
        self._discard_prefetched(table, None)

    async def size(self, table: str, *, timeout: float | None = None) -> int:
        """Return how many rows the table holds. Cancelling it changes nothing."""
        return int(await self._call("size", table, timeout))

    async def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Return what `ReplayServer.status` does. Cancelling it changes nothing."""
        wait = Wait("asking for the status", None, timeout)
        await self._begin()
        return dict(await self._connection.call(wait, "status"))

    async def latest(
        self,
        name: str,
        *,
        newer_than: int | None = None,
        tensors: bool = False,
        timeout: float | None = None,
    ) -> tuple[int, Any]:
        """Return the newest version published under `name`, and a copy of its weights.

        It waits for the first version, or for one above `newer_than`. To follow a learner
        cheaply, loop on that in a task of its own. Arrays and tensors all arrive as NumPy arrays
        (bfloat16 as float32), or with `tensors=True` all as tensors.

        Whatever a restarted server publishes counts as newer than the lost one's versions.

        Cancelling it changes nothing.
        """
        name = check_name("the weights", name)
        after = 0 if newer_than is None else check_count("newer_than", newer_than, least=0)
        wait = Wait(f"waiting for weights {name!r} newer than version {after}", None, timeout)
        await self._begin()
        answer = None
        while answer is None:  # as it is when the session has been replaced
            inherited = after > 0 and self._weights_seen.get(name, False)
            answer = await self._connection.call(wait, "latest", name, after, inherited)
        published = Published(*answer)
        self._weights_seen[name] = False
        return published.version, thaw(published, tensors)

    # The session

    @property
    def _connection(self) -> Connection:
        if self._open is None:
            raise RuntimeError(_NOT_OPEN)
        return self._open

    async def _stay_in_session(self, connection: Connection) -> None:
        while loss := await connection.run():
            try:
                await self._rejoin(connection, loss)
            except Exception as obstacle:
                connection.fail(final_loss(loss, obstacle))
                break
        for writer in self._writers.values():
            writer.stop()

    async def _rejoin(self, connection: Connection, loss: aionet.PeerLost) -> None:
        await self._dialer.close(loss)
        assert connection.broken_at is not None
        dialer = await redial(self._address, self._settings, self._name, connection.broken_at)
        try:
            schemas = dict.fromkeys(self._readers) | {t: w.schema for t, w in self._writers.items()}
            infos = await reopen(dialer.channel, schemas, self._settings.peer_timeout)
            connection.check()
            rows = {table: writer.restart(infos[table]) for table, writer in self._writers.items()}
        except BaseException as error:
            await dialer.close(error)
            raise
        self._dialer = dialer
        connection.replace(dialer.channel, loss)
        for table, reader in self._readers.items():
            reader.restart(infos[table])
        self._weights_seen = dict.fromkeys(self._weights_seen, True)
        _log.warning("in a new session", cause=str(loss), unconfirmed_rows=sum(rows.values()))

    def _resume(self) -> None:
        for writer in self._writers.values():
            writer.send_sealed()

    def _report(self, message: Message) -> None:
        match message:
            case ("written", table, rows, cost):
                self._writers[table].confirm(rows, cost)
            case ("rejected", table, rows, kind, text):
                self._writers[table].reject(rows, kind, text)
            case _:
                raise ValueError("a message of an unknown form")

    async def _drain(self) -> None:
        """Flush for as long as the server keeps taking rows."""
        while True:
            before = self._rows_done()
            try:
                await self.flush(timeout=self._settings.peer_timeout)
                return
            except TimeoutError:
                if self._rows_done() == before:
                    raise

    def _rows_done(self) -> int:
        return sum(writer.rows_done for writer in self._writers.values())

    async def _close(self, error: BaseException | None) -> None:
        self._connection.fail(RuntimeError(_NOT_OPEN))
        self._open = None
        for table, writer in self._writers.items():
            writer.stop()
            if writer.pending:
                _log.warning("closed with unconfirmed rows", table=table, rows=writer.pending)
        for table, reader in self._readers.items():
            if reader.rows_lost:
                _log.warning("closed with drawn rows unread", table=table, rows=reader.rows_lost)
        try:
            # After a flush every row is confirmed, so a server that has gone has cost nothing.
            with contextlib.suppress(aionet.PeerLost):
                await self._dialer.close(error)
        finally:
            await self._tasks.close()

    async def _begin(self, *, alive: bool = True) -> None:
        """Start any call but a write, behind the rows that were written before it."""
        connection = self._connection
        await connection.pace()
        if alive:
            connection.check()
        for writer in self._writers.values():
            writer.seal()

    async def _call(self, operation: str, table: str, timeout: float | None, *args: Any) -> Any:
        table = check_name("a table", table)
        wait = Wait(f"{operation} on table {table!r}", table, timeout)
        await self._begin()
        return await self._connection.call(wait, operation, table, *args)

    async def _describe(self, table: str, schema: Any, wait: Wait) -> dict[str, Any]:
        info: dict[str, Any] = await self._connection.call(wait, "open", table, schema)
        return info

    # Writing

    async def _prepare_to_add(self, table: str, write: _Write, timeout: float | None) -> Writer:
        wait = Wait(f"adding a row to table {table!r}", table, timeout)
        writer = self._writers.get(table) or await self._open_writer(table, write, False, wait)
        assert writer is not None
        await writer.wait_for_room(1, wait)
        writer.mark = 0  # time has passed, so this row may complete a chunk that is due
        return writer

    async def _open_writer(
        self, table: str, first: _Write, columns: bool, wait: Wait
    ) -> Writer | None:
        """Return None if the table has no schema, and `first` has no rows to give it one."""
        table = check_name("a table", table)
        info = await self._describe(table, None, wait)
        if info["layout"]["schema"] is None:
            if (schema := _propose(info["layout"], first, columns)) is None:
                return None
            info = await self._describe(table, schema, wait)
        if table in self._readers:
            self._readers[table].stop_prefetching()
        limit = self._settings.max_message_bytes
        writer = Writer(table, info, self._connection, self._max_pending_rows, limit)
        return self._writers.setdefault(table, writer)  # another task may have been quicker

    # Sampling

    async def _open_reader(self, table: str, wait: Wait) -> Reader:
        table = check_name("a table", table)
        info = await self._describe(table, None, wait)
        # A client that also writes expects to draw what it has just flushed.
        prefetch = 0 if table in self._writers else self._prefetch
        limit = self._settings.max_message_bytes
        reader = Reader(table, info, self._connection, prefetch, limit)
        return self._readers.setdefault(table, reader)

    def _discard_prefetched(self, table: str, ids: NDArray[Any] | None) -> None:
        if table in self._readers:
            self._readers[table].discard(ids)


def _check_key(by: object) -> str | tuple[str, ...]:
    if isinstance(by, tuple | list):
        return tuple(check_name("a field", key) for key in by)
    return check_name("a field", by)


def _copy(values: Any) -> NDArray[Any]:
    return np.asarray(values).copy()


def _propose(layout: dict[str, Any], first: _Write, columns: bool) -> Any:
    """Infer a schema from the first write. A bad or an empty one must not set it."""
    schema = infer_schema(layout["kind"], first[0], columns=columns)
    builder = ChunkBuilder({**layout, "schema": schema})
    rows = len(builder.prepare(*first)) if columns else builder.add(*first)
    return schema if rows else None
