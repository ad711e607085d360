"""A client's life with its server, and with any server that takes the place of that one."""

import asyncio
import dataclasses
from typing import Any

import aionet
from aionet._internal import (
    ChannelSettings,
    Pacer,
    Tasks,
    Visit,
    check_name,
    get_logger,
    time_limit,
)
from rbcore.service._client.connection import Connection, Wait
from rbcore.service._client.remote_table import RemoteTable
from rbcore.service._client.subscriber import Subscriber
from rbcore.service._client.writer import Writer
from rbcore.service._protocol import SERVICE, ServerFinished, ServerRestarted

_log = get_logger(__name__)

_NOT_OPEN = "this ReplayClient is not open. Use it inside `async with ReplayClient(...)`."
_REDIAL_PAUSE = 0.02  # so that a server which ends every session is not dialled in a tight loop


class ClientSession:
    """Owns the connection, and the client's end of each table that has been used."""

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
        self.visit = Visit(address, settings, SERVICE, name)
        self._address, self._settings, self._name = address, settings, name
        self._limits = max_pending, prefetch, settings.max_message_bytes
        self._tables: dict[str, RemoteTable] = {}
        self._open: Connection | None = None
        self._parting: asyncio.Task[None] | None = None  # from a server that has finished

    @property
    def connection(self) -> Connection:
        if self._open is None:
            raise RuntimeError(_NOT_OPEN)
        return self._open

    async def open(self) -> None:
        self._open = Connection(await self.visit.open(), self._address, self.pacer)
        self.tasks.spawn(self._follow_servers(self._open))

    async def close(self, error: BaseException | None) -> None:
        self._end(self.connection, RuntimeError(_NOT_OPEN))
        self._open = None
        for name, table in self._tables.items():
            if table.writer and table.writer.pending:
                log = _log.warning if self._parting is None else _log.info
                log("closed with unconfirmed rows", table=name, rows=table.writer.pending)
            if table.fetcher and (rows := table.fetcher.rows_lost):
                _log.warning("closed with drawn rows unread", table=name, rows=rows)
        try:
            if self._parting is not None and (error is None or isinstance(error, Exception)):
                await self._parting
            else:
                await self.visit.close(error)
        finally:
            await self.tasks.close()

    def table(self, name: str) -> RemoteTable:
        connection = self.connection
        if type(name) is not str or name not in self._tables:
            name = check_name("a table", name)
            self._tables.setdefault(name, RemoteTable(name, connection, *self._limits))
        return self._tables[name]

    async def begin(self, *, alive: bool = True) -> Connection:
        """Start any call but a write, behind the rows that were written before it."""
        connection = self.connection
        await connection.pace()
        if alive:
            connection.caller.check()
        for writer in self.writers.values():
            writer.seal()
        return connection

    # Writing

    async def open_writer(
        self, name: str, first: tuple[Any, Any, Any, bool], wait: Wait
    ) -> Writer | None:
        table = self.table(name)
        wait.table = table.name
        await self.begin()
        if writer := await table.open_writer(first, wait):
            self.writers[table.name] = writer
        return writer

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

    # What the server does unasked

    async def _follow_servers(self, connection: Connection) -> None:
        """Deliver what the server sends, and find its successor whenever it is lost."""
        listening = self._listen(connection)
        while True:
            self.visit.conversation.tasks.spawn(connection.watch())
            await asyncio.wait([listening])
            if connection.caller.failure is not None:
                return
            if not isinstance(loss := listening.result(), aionet.PeerLost):
                self._end(connection, loss)
                return
            try:
                listening = await self._rejoin(connection, loss)
            except Exception as obstacle:
                self._end(connection, _final_loss(loss, obstacle, self._rows_pending()))
                return

    def _listen(self, connection: Connection) -> asyncio.Task[aionet.Error]:
        def handle(message: Any) -> None:
            if not connection.caller.handle(message):
                self._take_report(connection, message)

        conversation = connection.caller.conversation = self.visit.conversation
        return conversation.tasks.spawn(conversation.run(handle))

    def _take_report(self, connection: Connection, message: Any) -> None:
        match message:
            case ("written", table, rows, cost):
                self.writers[table].confirm(rows, cost)
            case ("rejected", table, rows, kind, text):
                self.writers[table].reject(rows, kind, text)
            case ("finished",) if connection.caller.failure is None:
                rows = self._rows_pending()
                tail = f" It did not take this client's last {rows} rows." if rows else ""
                text = f"the server at {self._address} has finished its work.{tail}"
                self._end(connection, ServerFinished(text, rows))
                # The server waits for this, and the caller may be busy for long.
                self._parting = self.tasks.spawn(self.visit.close(None))
        # Any other kind comes from a later release.
        connection.reported.notify()

    async def _rejoin(
        self, connection: Connection, loss: aionet.PeerLost
    ) -> asyncio.Task[aionet.Error]:
        """Open a new session within `peer_timeout` of the break, and return what listens to it."""
        loop = asyncio.get_running_loop()
        connection.is_ready = False
        deadline = (connection.broken_at or loop.time()) + self._settings.peer_timeout
        await self.visit.close(loss)
        await asyncio.sleep(_REDIAL_PAUSE)
        if (left := deadline - loop.time()) <= 0:
            raise TimeoutError
        settings = dataclasses.replace(self._settings, connect_timeout=left)
        visit = Visit(self._address, settings, SERVICE, self._name)
        await visit.open()
        self.visit = visit
        listening = self._listen(connection)
        try:
            infos = await self._reopen(connection, listening)
            rows = sum(table.restart(infos.get(name)) for name, table in self._tables.items())
        except BaseException as error:
            if self._parting is None:
                await visit.close(error)
            raise
        connection.restart(loss)
        self.subscriber.restart()
        _log.warning(
            "in a new session: rows newer than the lost server's last snapshot may be gone",
            cause=str(loss),
            unconfirmed_rows=rows,
        )
        return listening

    async def _reopen(
        self, connection: Connection, listening: asyncio.Task[aionet.Error]
    ) -> dict[str, Any]:
        """Describe the tables that are in use, offering each its schema."""
        caller, infos = connection.caller, {}
        listening.add_done_callback(lambda _: caller.changed.notify())
        async with time_limit(self._settings.peer_timeout, lambda: "it does not answer"):
            for name, table in list(self._tables.items()):
                if table.writer or table.fetcher:
                    schema = table.writer.schema if table.writer else None
                    caller.send(call := caller.prepare("open", (name, schema), "reopen"))
                    while not (call.done or listening.done() or caller.failure):
                        await caller.changed.wait()
                    caller.check()
                    if not call.done:
                        raise listening.result()
                    infos[name] = call.result()
        caller.check()
        return infos

    def _end(self, connection: Connection, error: Exception) -> None:
        connection.fail(error)
        for writer in self.writers.values():
            writer.stop()


def _final_loss(loss: aionet.PeerLost, obstacle: Exception, rows: int) -> aionet.PeerLost:
    """The error for a client whose search for a new server ended with `obstacle`.

    It counts the unconfirmed `rows`, since a user cannot tell how many a message held.
    """
    if isinstance(obstacle, TimeoutError):
        outcome = "no server took its place within peer_timeout"
    else:
        outcome = f"this client cannot go on with the server that took its place: {obstacle}"
    tail = f"; {rows} rows were written and not confirmed" if rows else ""
    return aionet.PeerLost(f"{loss}; {outcome}{tail}", loss.peer, rows)
