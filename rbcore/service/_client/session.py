"""A client's life with its server, and with any server that takes the place of that one."""

import asyncio
import dataclasses
import secrets
import warnings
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
from rbcore.service._client.loans import Loans
from rbcore.service._client.publisher import Publisher
from rbcore.service._client.remote_table import RemoteTable
from rbcore.service._client.subscriber import Subscriber
from rbcore.service._client.writer import Loss, Writer
from rbcore.service._protocol import SERVICE, ServerFinished, ServerRestarted
from rbcore.service._weights.limits import Limits

_log = get_logger(__name__)

_NOT_OPEN = "this ReplayClient is not open. Use it inside `async with ReplayClient(...)`."
_REDIAL_PAUSE = 0.02  # so that a server which ends every session is not dialled in a tight loop


class ClientSession:
    """Owns the connection, and the client's end of each table that has been used.

    Attributes:
        tenure: rises with each server that does not know this client, and so has no leases of its.
        has_journal: whether the server has one.
        shard: the server's number, if it is one of several. It then tells what it is, in `server`,
            and what its `tables` are like.
    """

    def __init__(
        self,
        address: str,
        settings: ChannelSettings,
        name: str | None,
        max_pending: int,
        prefetch: int,
        weight_limits: Limits,
    ) -> None:
        self.writers: dict[str, Writer] = {}
        self.pacer = Pacer()
        self.tasks = Tasks()
        loans = Loans(self.tasks)
        self.subscriber = Subscriber(weight_limits, loans)
        self.publisher = Publisher(weight_limits, loans)
        self.tenure = 0
        self.has_journal = False
        self.shard: int | None = None
        self.server: int | None = None
        self.tables: dict[str, dict[str, Any]] = {}
        self.prefetch, self.weight_limits = prefetch, weight_limits
        self._identity = 1 + secrets.randbits(52)  # JSON carries that exactly, in any language
        self._membership: int | None = None
        self.visit = Visit(address, settings, SERVICE, name, self._identity)
        self._address, self._settings, self._name = address, settings, name
        self._limits = max_pending, prefetch, settings.max_message_bytes
        self._tables: dict[str, RemoteTable] = {}
        self._open: Connection | None = None
        self._parting: asyncio.Task[None] | None = None  # from a server that has finished
        # Rows that lost servers never confirmed, and those that they took back; and how many of
        # each an error has told of.
        self._in_doubt = self._rolled_back = 0
        self._told = (0, 0)
        self._warning: Warning | None = None  # that a filter has made an error

    @property
    def connection(self) -> Connection:
        if self._open is None:
            raise RuntimeError(_NOT_OPEN)
        return self._open

    async def open(self) -> None:
        connection = Connection(await self.visit.open(), self._address, self.pacer)
        listening = self._listen(connection)
        try:
            try:
                seconds = max(self._settings.connect_timeout, self._settings.peer_timeout)
                await self._join(connection, listening, seconds)
                connection.go_on()
            except aionet.Error:
                pass  # the server has finished or gone since the handshake, which calls will tell
        except BaseException as error:
            await self.visit.close(error)
            await self.tasks.close()
            raise
        self._open = connection
        self.tasks.spawn(self._follow_servers(connection, listening))

    async def close(self, error: BaseException | None) -> None:
        connection = self.connection
        connection.receipts.close()
        for table in self._tables.values():
            if table.fetcher is not None:
                table.fetcher.stop_prefetching()
        self._end(connection, RuntimeError(_NOT_OPEN))
        self._open = None
        self.subscriber.close()
        self.publisher.close()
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

    def check_tenure(self, tenure: object) -> None:
        """From any thread: raise `PeerLost` if the leases from that time are known to be lost."""
        failure = None if self._open is None else self._open.caller.failure
        if isinstance(failure, aionet.PeerLost):
            raise aionet.PeerLost(str(failure), failure.peer, failure.unconfirmed)
        if tenure != self.tenure or failure is not None:
            raise aionet.PeerLost(
                f"the server at {self._address} has lost this client's session, and the rows that "
                "it had taken have gone back",
                self._address,
                0,
            )

    def table(self, name: str) -> RemoteTable:
        connection = self.connection
        if type(name) is not str or name not in self._tables:
            name = check_name("a table", name)
            self._tables.setdefault(name, RemoteTable(name, connection, *self._limits))
        return self._tables[name]

    async def begin(self, *, alive: bool = True) -> Connection:
        """Start any call but a write, behind the rows that were written before it."""
        connection = self.connection
        if connection.pacer.due():
            await connection.pace()
        if connection.receipts:
            connection.receipts.collect()
        if self._warning is not None:
            warning, self._warning = self._warning, None
            raise warning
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
        told = self._told  # so that every flush that is open at a restart raises
        for writer, target in [(each, each.rows_sealed) for each in self.writers.values()]:
            await writer.wait_until_done(target, wait)
        for writer in self.writers.values():
            writer.raise_rejection()
        rows, rolled_back = self._in_doubt - told[0], self._rolled_back - told[1]
        if rows and self._tell_of_doubts():
            raise ServerRestarted(
                f"the server at {self._address} was lost before it confirmed {rows} rows, which "
                "were not sent again. Rows that it confirmed after its last snapshot may be gone "
                f"too, and {rolled_back} are known to be. This client has a new session, and can "
                "go on.",
                rows,
                rolled_back=rolled_back,
            )

    def _tell_of_doubts(self) -> bool:
        """Take them out of the client's last error. Return False if that has counted them."""
        failure = self.connection.caller.failure
        if isinstance(failure, ServerFinished | aionet.PeerLost):
            if failure.__traceback__ is not None:  # it has been raised
                return False
            failure.unconfirmed -= self._in_doubt - self._told[0]
        self._told = self._in_doubt, self._rolled_back
        return True

    async def drain(self) -> None:
        """Flush for as long as the server keeps taking rows, and let it hear of those that came."""
        await self.connection.receipts.collect_all()
        while True:
            before = self._rows_done()
            try:
                await self.flush(self._settings.peer_timeout)
                break
            except TimeoutError as error:
                if self._rows_done() == before:
                    error.add_note(
                        "Leaving a client's block flushes. A learner that has stopped drawing "
                        "releases its actors with `await server.finish()`."
                    )
                    raise
        await self._until_settled(self.connection)

    async def _until_settled(self, connection: Connection) -> None:
        caller = connection.caller

        def is_settled() -> bool:
            calls = [call for call in caller.open.values() if call.message[2] == "settle"]
            return not calls or caller.failure is not None or connection.refusal is not None

        try:
            async with asyncio.timeout(min(self._settings.peer_timeout, 1e9)):
                while not is_settled():
                    await caller.changed.wait()
        except TimeoutError:
            _log.warning("the server has not heard which rows arrived, and may give them out again")
            self.visit.conversation.channel.abort("it does not answer")

    def _rows_done(self) -> int:
        return sum(writer.rows_done for writer in self.writers.values())

    def _rows_unconfirmed(self) -> int:
        pending = sum(writer.pending for writer in self.writers.values())
        return pending + self._in_doubt - self._told[0]

    # What the server does unasked

    async def _follow_servers(
        self, connection: Connection, listening: asyncio.Task[aionet.Error]
    ) -> None:
        """Deliver what the server sends, and find its successor whenever it is lost."""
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
                self._end(connection, _final_loss(loss, obstacle, self._rows_unconfirmed()))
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
                rows = self._rows_unconfirmed()
                doubts = self._in_doubt - self._told[0]
                last = rows - doubts
                tail = f" It did not take this client's last {last} rows." if last else ""
                tail += f" An earlier server never confirmed {doubts} others." if doubts else ""
                text = f"the server at {self._address} has finished its work.{tail}"
                self._end(connection, ServerFinished(text, rows))
                # The server waits for this, and the caller may be busy for long.
                self._parting = self.tasks.spawn(self._part(connection))
            case ("failed", text):
                connection.refusal = aionet.Error(text)
                connection.caller.changed.notify()
                for writer in self.writers.values():
                    writer.refresh()
        # Any other kind comes from a later release.
        connection.reported.notify()

    async def _part(self, connection: Connection) -> None:
        await connection.receipts.collect_all()
        await self.visit.close(None)

    async def _rejoin(
        self, connection: Connection, loss: aionet.PeerLost
    ) -> asyncio.Task[aionet.Error]:
        """Open a new session within `peer_timeout` of the break, and return what listens to it."""
        loop, seconds = asyncio.get_running_loop(), self._settings.peer_timeout
        connection.is_ready = False
        broken_at = loop.time()
        while True:
            broken_at = self.visit.conversation.channel.broken_at or broken_at
            await self.visit.close(loss)
            await asyncio.sleep(_REDIAL_PAUSE)
            connection.refusal = None  # whoever waited has heard; later calls wait for a new server
            for writer in self.writers.values():
                writer.refresh()
            if (left := broken_at + seconds - loop.time()) <= 0:
                raise TimeoutError
            settings = dataclasses.replace(self._settings, connect_timeout=left)
            visit = Visit(self._address, settings, SERVICE, self._name, self._identity)
            await visit.open()
            self.visit = visit
            listening = self._listen(connection)
            try:
                await self._go_on(connection, listening, loss)
            except BaseException as error:
                if isinstance(error, aionet.PeerLost) and listening.done():
                    continue  # this server has gone too
                if self._parting is None:
                    await visit.close(error)
                raise
            return listening

    async def _go_on(
        self, connection: Connection, listening: asyncio.Task[aionet.Error], loss: aionet.PeerLost
    ) -> None:
        """Introduce the client to a new server, and line up what that one lacks."""
        seconds, known_as, infos = self._settings.peer_timeout, self._membership, {}
        try:
            await self._join(connection, listening, seconds)
            for name, table in list(self._tables.items()):
                if table.writer or table.fetcher:
                    schema = table.writer.schema if table.writer else None
                    infos[name] = await _ask(connection, listening, seconds, "open", name, schema)
        except BaseException:
            self._membership = known_as
            raise
        kept = {name: writer.rows_kept(infos[name]) for name, writer in self.writers.items()}
        if known_as is not None and self._membership == known_as and None not in kept.values():
            connection.resume({name: rows or 0 for name, rows in kept.items()})
            for name, writer in self.writers.items():
                writer.restart(infos[name])
            _log.info("the server has restarted, and nothing is lost", cause=str(loss))
        else:
            self.tenure += 1
            for name, table in self._tables.items():
                table.restart(infos.get(name))
            losses = [writer.restart(infos[name]) for name, writer in self.writers.items()]
            connection.restart(loss)
            self.subscriber.restart()
            self._report_restart(loss, Loss(*map(sum, zip(Loss(0, 0, 0), *losses, strict=True))))
        connection.go_on()
        self.publisher.restart(connection, self.tasks)
        for writer in self.writers.values():
            writer.refresh()

    async def _join(
        self, connection: Connection, listening: asyncio.Task[aionet.Error], seconds: float
    ) -> None:
        """No change leaves before this is answered, so a journal never has one of a stranger's."""
        self._membership, self.has_journal = None, False
        if self.visit.conversation.channel.identity:
            place = () if self.shard is None else (self.shard,)
            answer = await _ask(connection, listening, seconds, "join", *place)
            self.server, self.tables = answer.get("server"), answer.get("tables", {})
            self.has_journal = answer["journal"]
            self._membership = answer["membership"] if self.has_journal else None
            connection.has_pieces = answer.get("pieces", False)
        else:
            connection.has_pieces = False

    def _report_restart(self, cause: aionet.PeerLost, loss: Loss) -> None:
        if loss.unconfirmed:
            self._in_doubt += loss.unconfirmed
            self._rolled_back += loss.rolled_back
        _log.warning(
            "in a new session: rows newer than the lost server's last snapshot may be gone",
            cause=str(cause),
            unconfirmed_rows=loss.unconfirmed,
        )
        if loss.missing:
            # The number keeps Python from hiding a warning that repeats an earlier one's text.
            text = (
                f"restart {self.tenure} of the server at {self._address} has lost {loss.missing} "
                f"of this client's rows, of which it had confirmed {loss.rolled_back}."
            ) + ("" if self.has_journal else " A server with journal=True would keep them.")
            try:
                warnings.warn(text, RuntimeWarning, stacklevel=1)
            except RuntimeWarning as warning:
                self._warning = warning

    def _end(self, connection: Connection, error: Exception) -> None:
        connection.fail(error)
        for writer in self.writers.values():
            writer.stop()


async def _ask(
    connection: Connection,
    listening: asyncio.Task[aionet.Error],
    seconds: float,
    operation: str,
    *args: Any,
) -> Any:
    """Make a call ahead of those that are lined up."""
    caller = connection.caller
    listening.add_done_callback(lambda _: caller.changed.notify())
    caller.send(call := caller.prepare(operation, args, "greeting"))
    async with time_limit(min(seconds, 1e9), lambda: "the server does not answer"):
        while not (call.done or listening.done() or caller.failure):
            await caller.changed.wait()
    caller.check()
    if not call.done:
        caller.finish(call)
        raise listening.result()
    return call.result()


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
