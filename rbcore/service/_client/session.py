"""A client's life with its server, and with any server that takes the place of that one."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

import aionet
from aionet._internal import ChannelSettings, Dialer, Pacer, Tasks, get_logger
from rbcore._rows.chunks import ChunkBuilder
from rbcore._rows.fields import infer_schema
from rbcore.service._checks import check_name
from rbcore.service._client.connection import Connection, Wait
from rbcore.service._client.reader import Reader
from rbcore.service._client.rejoin import final_loss, redial, reopen
from rbcore.service._client.subscriber import Subscriber
from rbcore.service._client.writer import Writer
from rbcore.service._errors import ServerFinished, ServerRestarted
from rbcore.service._protocol import SERVICE, Message

_log = get_logger(__name__)

_NOT_OPEN = "this ReplayClient is not open. Use it inside `async with ReplayClient(...)`."

Write = tuple[Mapping[str, Any], Any, Any]  # a row or columns, their priorities, their streams


class Session:
    """Owns the connection, and the writer and the reader of each table that has been used."""

    def __init__(
        self,
        address: str,
        settings: ChannelSettings,
        name: str | None,
        max_pending: int,
        prefetch: int,
    ) -> None:
        self.writers: dict[str, Writer] = {}
        self.subscriber = Subscriber()
        self.pacer = Pacer()
        self.tasks = Tasks()
        self._address = address
        self._settings = settings
        self._name = name
        self._max_pending = max_pending
        self._prefetch = prefetch
        self._dialer = Dialer(address, settings, service=SERVICE, name=name)
        self._readers: dict[str, Reader] = {}
        self._open: Connection | None = None
        self._parting: asyncio.Task[None] | None = None  # from a server that has finished

    @property
    def connection(self) -> Connection:
        if self._open is None:
            raise RuntimeError(_NOT_OPEN)
        return self._open

    async def open(self) -> None:
        channel = await self._dialer.open()
        self._open = Connection(channel, self._address, self.pacer, self._report, self._resume)
        self.tasks.spawn(self._stay(self._open))

    async def close(self, error: BaseException | None) -> None:
        self.connection.fail(RuntimeError(_NOT_OPEN))
        self._open = None
        for table, writer in self.writers.items():
            writer.stop()
            if writer.pending:
                log = _log.warning if self._parting is None else _log.info
                log("closed with unconfirmed rows", table=table, rows=writer.pending)
        for table, reader in self._readers.items():
            if reader.rows_lost:
                _log.warning("closed with drawn rows unread", table=table, rows=reader.rows_lost)
        try:
            if self._parting is not None and (error is None or isinstance(error, Exception)):
                await self._parting
            else:
                await self._hang_up(error)
        finally:
            await self.tasks.close()

    async def _hang_up(self, error: BaseException | None) -> None:
        # Unconfirmed rows have been reported by now, so a server that has gone adds nothing.
        with contextlib.suppress(aionet.PeerLost):
            await self._dialer.close(error)

    # Calls

    async def begin(self, *, alive: bool = True) -> Connection:
        """Start any call but a write, behind the rows that were written before it."""
        connection = self.connection
        await connection.pace()
        if alive:
            connection.check()
        for writer in self.writers.values():
            writer.seal()
        return connection

    async def call(self, operation: str, table: str, timeout: float | None, *args: Any) -> Any:
        table = check_name("a table", table)
        wait = Wait(f"{operation} on table {table!r}", table, timeout)
        return await (await self.begin()).call(wait, operation, table, *args)

    async def _describe(self, table: str, schema: Any, wait: Wait) -> dict[str, Any]:
        info: dict[str, Any] = await self.connection.call(wait, "open", table, schema)
        return info

    # Writing

    async def open_writer(
        self, table: str, first: Write, columns: bool, wait: Wait
    ) -> Writer | None:
        """Return None if the table has no schema, and `first` has no rows to give it one."""
        table = check_name("a table", table)
        info = await self._describe(table, None, wait)
        if info["layout"]["schema"] is None:
            if (schema := _propose(info["layout"], first, columns)) is None:
                return None
            info = await self._describe(table, schema, wait)
        self.connection.check()  # a writer that came after the end would never be stopped
        if table in self._readers:
            self._readers[table].stop_prefetching()
        limit = self._settings.max_message_bytes
        writer = Writer(table, info, self.connection, self._max_pending, limit)
        return self.writers.setdefault(table, writer)  # another task may have been quicker

    async def flush(self, timeout: float | None) -> None:
        wait = Wait("", None, timeout)
        await self.begin(alive=False)
        writers = list(self.writers.values())
        reported = sum(writer.doubts_reported for writer in writers)
        for writer, target in [(each, each.rows_accepted) for each in writers]:
            await writer.wait_until_done(target, wait)
        for writer in self.writers.values():
            writer.raise_rejection()
        if rows := sum(writer.rows_in_doubt for writer in writers) - reported:
            for writer in writers:
                writer.doubts_reported = writer.rows_in_doubt
            raise ServerRestarted(
                f"the server at {self._address} was lost before it confirmed {rows} rows, which "
                "were not sent again. Rows that it confirmed after its last snapshot may be gone "
                "too. This client has a new session, and can go on.",
                rows,
            )

    async def drain(self) -> None:
        """Flush for as long as the server keeps taking rows."""
        while True:
            before = self._rows_done()
            try:
                await self.flush(self._settings.peer_timeout)
                return
            except TimeoutError as error:
                if self._rows_done() == before:
                    error.add_note(
                        "Leaving a client's block flushes. A learner that has stopped drawing "
                        "releases its actors with `await server.finish()`."
                    )
                    raise

    def _rows_done(self) -> int:
        return sum(writer.rows_done for writer in self.writers.values())

    def _rows_pending(self) -> int:
        return sum(writer.pending for writer in self.writers.values())

    # Sampling

    async def reader(self, table: str, wait: Wait) -> Reader:
        """Begin a draw from this table."""
        connection = await self.begin()
        if table in self._readers:
            return self._readers[table]
        table = check_name("a table", table)
        info = await self._describe(table, None, wait)
        # A client that also writes expects to draw what it has just flushed.
        prefetch = 0 if table in self.writers else self._prefetch
        reader = Reader(table, info, connection, prefetch, self._settings.max_message_bytes)
        return self._readers.setdefault(table, reader)

    def discard_prefetched(self, table: str, ids: NDArray[Any] | None) -> None:
        if table in self._readers:
            self._readers[table].discard(ids)

    # What the server does unasked

    async def _stay(self, connection: Connection) -> None:
        while loss := await connection.run():
            try:
                await self._rejoin(connection, loss)
            except ServerFinished:
                connection.fail(self._finished())
                break
            except Exception as obstacle:
                connection.fail(final_loss(loss, obstacle, self._rows_pending()))
                break
        self._stop_writers()

    async def _rejoin(self, connection: Connection, loss: aionet.PeerLost) -> None:
        await self._dialer.close(loss)
        assert connection.broken_at is not None
        dialer = await redial(self._address, self._settings, self._name, connection.broken_at)
        try:
            schemas = dict.fromkeys(self._readers) | {t: w.schema for t, w in self.writers.items()}
            infos = await reopen(dialer.channel, schemas, self._settings.peer_timeout)
            connection.check()
            rows = {table: writer.restart(infos[table]) for table, writer in self.writers.items()}
        except BaseException as error:
            await dialer.close(error)
            raise
        self._dialer = dialer
        connection.replace(dialer.channel, loss)
        for table, reader in self._readers.items():
            reader.restart(infos[table])
        self.subscriber.restart()
        _log.warning(
            "in a new session: rows newer than the lost server's last snapshot may be gone",
            cause=str(loss),
            unconfirmed_rows=sum(rows.values()),
        )

    def _resume(self) -> None:
        for writer in self.writers.values():
            writer.send_sealed()

    def _report(self, message: Message) -> None:
        match message:
            case ("written", table, rows, cost):
                self.writers[table].confirm(rows, cost)
            case ("rejected", table, rows, kind, text):
                self.writers[table].reject(rows, kind, text)
            case ("finished",):
                self._part()
            case (str(kind), *_) if kind not in ("result", "error", "written", "rejected"):
                pass  # from a later release
            case _:
                raise ValueError("a message of an unknown form")

    def _part(self) -> None:
        """End the session now: the server waits for that, and the caller may be busy for long."""
        if self._open is not None and self._open.failure is None:
            self._open.fail(self._finished())
            self._stop_writers()
            self._parting = self.tasks.spawn(self._hang_up(None))

    def _finished(self) -> ServerFinished:
        rows = self._rows_pending()
        tail = f" It did not take this client's last {rows} rows." if rows else ""
        return ServerFinished(f"the server at {self._address} has finished its work.{tail}", rows)

    def _stop_writers(self) -> None:
        for writer in self.writers.values():
            writer.stop()


def _propose(layout: dict[str, Any], first: Write, columns: bool) -> Any:
    """Infer a schema from the first write. A bad or an empty one must not set it."""
    schema = infer_schema(layout["kind"], first[0], columns=columns)
    builder = ChunkBuilder({**layout, "schema": schema})
    rows = len(builder.prepare(*first)) if columns else builder.add(*first)
    return schema if rows else None
