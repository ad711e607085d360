"""Serves tables and published weights to replay clients."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from ssl import SSLContext
from types import TracebackType
from typing import Any, Self

import aionet
from aionet._internal import (
    PEER_TIMEOUT,
    QUEUE_BYTES,
    ChannelSettings,
    Conversation,
    Host,
    Pacer,
    PeerDeadline,
    Tasks,
    check_amount,
    check_name,
    check_timeout,
    get_logger,
    time_limit,
    to_the_end,
)
from rbcore.service._journal.journal import Journal
from rbcore.service._protocol import SERVICE
from rbcore.service._server.folder import ServerFolder
from rbcore.service._server.members import Join, Members
from rbcore.service._server.session import ServerSession
from rbcore.service._server.status import Meter
from rbcore.service._table.gate import Gate
from rbcore.service._table.table import Table
from rbcore.service._weights.limits import DEFAULT_MESSAGE_BYTES, Limits
from rbcore.service._weights.store import WeightStore

_log = get_logger(__name__)

_TAKEOVER_SECONDS = 2.0  # for how long a client's name is kept after its connection broke


class ReplayServer:
    """Serves named tables, and published weights, while its `async with` block runs.

    Entering raises `OSError` if the address cannot be bound or another server has `snapshot_dir`,
    and `rbcore.SnapshotError` if a file there is damaged or does not fit the tables. Leaving waits
    up to `peer_timeout` for clients to say that the rows drawn from queues have arrived. After
    that, the tables stay usable. Clients then wait `peer_timeout` for another server at this
    address, unless `finish` has told them that none will come.

    No id from an earlier server names a new row here. To that end the ids of an empty buffer jump
    ahead on entering. A buffer that already holds rows keeps its ids, and clients see other ones.

    Args:
        address: `tcp://host:port` or `unix://path`. Port 0 picks a free one.
        tables: the tables, by the names that clients use.
        snapshot_dir: a folder for snapshots. Entering restores the last one into the tables' empty
            buffers, with their counts and the weights' version numbers. Leaving takes one, even
            when cancelled; if that fails, a normal exit raises the `OSError`.
        snapshot_interval: the seconds from one snapshot to the next; 0 for no timer.
        journal: put every change into `snapshot_dir` before confirming it. To clients, a restart
            within their `peer_timeout` is then only a cut connection, and rows keep their ids.
            If the journal has failed, no snapshot is taken, and a normal exit raises `OSError`.
        on_peer_lost: called with the `aionet.PeerLost` of each client that did not end cleanly,
            once its streams are closed. The error's `peer` is the client's name.
        queue_bytes: the bound on each of a client's queues: incoming messages, outgoing
            messages, and the rows that each table's limiter holds back.
        max_message_bytes: the largest chunk or batch.
        peer_timeout: how many seconds a client with a broken connection has to come back.
        token: a secret that clients must know.
        ssl: a server-side context, for TLS.
        shared_memory: whether large arrays may pass through shared memory, on one host without TLS.
        accept_weights: whether clients may `publish`. Any of them can then replace any weights.
        max_weight_bytes: the largest set of weights. By default it is `max_message_bytes` if that
            is given, and otherwise 32 GiB.

    Raises:
        TypeError, ValueError: an argument is wrong, as `journal` is without `snapshot_dir`.

    Example::

        import rbcore
        from rbcore.service import ReplayServer, Table

        table = Table(rbcore.ReplayBuffer(1000))
        async with ReplayServer("tcp://127.0.0.1:0", {"replay": table}) as server:
            print("Clients connect to", server.address)
            await server.publish("policy", {"epsilon": 0.1})
            await server.finish()
    """

    def __init__(
        self,
        address: str,
        tables: Mapping[str, Table],
        *,
        snapshot_dir: str | os.PathLike[str] | None = None,
        snapshot_interval: float = 300.0,
        journal: bool = False,
        on_peer_lost: Callable[[aionet.PeerLost], object] | None = None,
        queue_bytes: int = QUEUE_BYTES,
        max_message_bytes: int = DEFAULT_MESSAGE_BYTES,
        peer_timeout: float = PEER_TIMEOUT,
        token: str | None = None,
        ssl: SSLContext | None = None,
        shared_memory: bool = True,
        accept_weights: bool = False,
        max_weight_bytes: int | None = None,
    ) -> None:
        self._tables = _check_tables(tables)
        self._gates = {name: table._gate for name, table in self._tables.items()}
        self._on_peer_lost = on_peer_lost
        self._settings = ChannelSettings(
            queue_bytes=queue_bytes,
            max_message_bytes=max_message_bytes,
            peer_timeout=peer_timeout,
            token=token,
            ssl=ssl,
            shared_memory=shared_memory,
        )
        self._host = Host(address, self._settings, SERVICE, self._serve, self._make_way)
        if not isinstance(accept_weights, bool):
            raise TypeError(f"accept_weights must be True or False, not {accept_weights!r:.100}.")
        self._weights = WeightStore(
            Limits.of(max_weight_bytes, max_message_bytes),
            accepts=accept_weights,
            may_share=shared_memory and ssl is None,
        )
        self._identity = secrets.randbits(62)  # which shows a client two names for one server
        self._members = Members(self._gates)
        interval = check_amount("snapshot_interval", snapshot_interval) or None
        _check_journal(journal, snapshot_dir, self._tables)
        self._folder = None
        if snapshot_dir is not None:
            self._folder = ServerFolder(
                snapshot_dir, interval, journal, self._gates, self._members, self._weights
            )
        self._journal: Journal | None = None
        self._meter = Meter(self._tables, self._members)
        self._sessions: set[ServerSession] = set()
        self._awaited: dict[int, Join] = {}  # an earlier server's clients, until they come back
        self._tasks = Tasks()
        self._pacer = Pacer()
        self._entered = False
        self._serving = False
        self._finished = False
        self._is_winding_down = self._closing = False

    @property
    def address(self) -> str:
        """The address for clients, with the port that was bound."""
        return self._host.address

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a ReplayServer runs once. Make a new one for the same tables.")
        self._entered = True
        if any(gate.contents.journal for gate in self._gates.values()):
            raise RuntimeError("another server keeps a journal of these tables. Close it first.")
        folder = self._folder
        try:
            if folder is not None:
                await folder.open()
                self._journal = folder.journal
            for gate in self._gates.values():
                await gate.until_resumed()
                if gate.facts():
                    gate.version_of = self._weights.version
                    self._weights.on_version.append(gate.settle)
                gate.begin_serving()
            self._awaited = dict(self._members.joined)
            self._started = asyncio.get_running_loop().time()
            await self._host.open()
        except BaseException:
            if folder is not None:
                await to_the_end(folder.abandon())
            raise
        self._serving = True
        self._deadline = PeerDeadline(self._settings.peer_timeout, self._give_up_waiting)
        self._meter.start()
        self._tasks.spawn(self._meter.run())
        if folder is not None:
            self._tasks.spawn(folder.save_on_time())
        if folder is not None and self._journal is not None:
            self._tasks.spawn(folder.save_on_size(self._journal))
            self._tasks.spawn(self._report_failure())
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._deadline.cancel()
        try:
            await self._wind_down()
        finally:
            self._closing = True
            try:
                await self._host.close(error)
            finally:
                await to_the_end(self._shut_down(failing=error is not None))

    async def _wind_down(self) -> None:
        """Make no more batches, and wait for word of the queues' rows that are on their way."""

        def unsettled() -> list[Gate]:
            present = {session.member.identity for session in self._sessions}
            return [
                gate
                for gate in self._gates.values()
                if any(each.drawn and each.holder in present for each in gate.contents.leases)
            ]

        self._is_winding_down = True
        for session in self._sessions:
            session.stop_drawing()
        with contextlib.suppress(TimeoutError, aionet.Error):
            async with asyncio.timeout(min(self._settings.peer_timeout, 1e9)):
                if self._journal is not None:
                    await self._journal.sync()
                while gates := unsettled():
                    await gates[0].changed.wait()

    async def _shut_down(self, failing: bool) -> None:
        self._serving = False
        await self._tasks.close()
        try:
            if self._folder is not None:
                await self._folder.close()
        except Exception:
            if not failing:  # else it is in the log, and must not hide the block's own error
                raise
        finally:
            self._weights.close()
            for identity in list(self._members.joined):  # the folder keeps them, if anything does
                self._members.part(identity, for_good=False)

    async def finish(self, *, timeout: float | None = None) -> None:
        """Tell all clients that the work is over, and return once the connected ones have heard.

        Their calls raise `ServerFinished`, waiting ones too, and so do those of clients that come
        later. No more of their rows go in. The tables stay usable in this process.

        Cancelling it stops only the waiting.

        Args:
            timeout: how many seconds to wait; None for no limit.

        Raises:
            TimeoutError: some client had not heard after `timeout` seconds.
            RuntimeError: the server is not running.
        """
        timeout = check_timeout(timeout)
        if not self._serving:
            raise RuntimeError("this ReplayServer is not running. Finish inside its `async with`.")
        self._finished = True
        sessions = list(self._sessions)
        for session in sessions:
            session.finish()
        async with time_limit(timeout, lambda: f"{len(self._sessions)} clients have not left"):
            for session in sessions:
                await session.wait_until_gone()

    async def snapshot(self) -> Path:
        """Save all tables to `snapshot_dir` now, and return the file.

        It holds the state of one moment, while writers and samplers go on. Writers wait only if
        they outrun it by a fifth of a table. Cancelling it waits for a save that has begun.

        Raises:
            OSError: it could not be written. The last snapshot is whole.
            RuntimeError: the server has no `snapshot_dir`, or is not running.
        """
        if self._folder is None:
            raise RuntimeError("this ReplayServer has nowhere to save to. Pass snapshot_dir=.")
        if not self._serving:
            raise RuntimeError("this ReplayServer is not running. Save inside its `async with`.")
        await self._folder.save()
        return self._folder.path

    def status(self) -> dict[str, Any]:
        """Return sizes, rates, memory, clients and who waits for whom, as data for JSON.

        Rates are in rows a second, over about the last ten seconds. docs/reference/server.md lists
        the keys; later releases may add more.
        """
        clients = [session.summary() for session in self._sessions]
        return {
            "address": self.address,
            **self._meter.status(),
            "clients": sorted(clients, key=lambda client: client["name"]),
            "weights": dict(self._weights.versions),
            "snapshots": None if self._folder is None else self._folder.status(),
            "journal": None if self._journal is None else self._journal.status(),
        }

    async def publish(self, name: str, weights: Any, *, version: int | None = None) -> int:
        """Make a copy of `weights` the newest version under `name`, and return its number.

        It never waits for clients: a slow one skips versions. A restarted server raises a number
        if a subscriber has had other weights under it, so use the one that is returned.

        Weights of over 64 MiB are copied off the loop, so leave them unchanged until it returns.
        Cancelling it publishes nothing.

        Args:
            name: what subscribers ask for.
            weights: anything that `aionet` can send, such as a `state_dict()`, on any device.
            version: their number, which must be above the last. By default they count from 1.

        Raises:
            TypeError: the weights hold something that cannot be sent.
            ValueError: they are larger than `max_weight_bytes`, or `version` does not rise.
        """
        name = check_name("the weights", name)
        if self._closing:
            raise RuntimeError("this ReplayServer has closed. Publish inside its `async with`.")
        if self._pacer.due():
            await asyncio.sleep(0)
            self._pacer.reset()
        return await self._weights.publish(name, weights, version)

    async def _until_journal_fails(self) -> None:
        while self._journal is None or self._journal.failure is None:
            await (asyncio.Event() if self._journal is None else self._journal.changed).wait()

    async def _report_failure(self) -> None:
        await self._until_journal_fails()
        for gate in self._gates.values():
            gate.settle()
        for session in self._sessions:
            session.report_failure()

    def _make_way(self, name: str, identity: int) -> bool:
        """Lose whoever has long been away under a newcomer's name. Return whether it may enter."""
        long_ago = asyncio.get_running_loop().time() - _TAKEOVER_SECONDS
        for session in self._sessions:
            channel = session.channel
            is_away = channel.broken_at is not None and channel.broken_at <= long_ago
            if session.member.identity == identity or (channel.name == name and is_away):
                channel.abort("a new session has taken its place")
                return False  # until that session's rows have gone back
        for member in list(self._awaited.values()):
            if member.name == name and member.identity != identity:
                if self._started > long_ago:
                    return False
                self._lose_awaited(member, "a new client has taken its name")
        return True

    def _give_up_waiting(self) -> None:
        for member in list(self._awaited.values()):
            seconds = self._settings.peer_timeout
            self._lose_awaited(member, f"it did not come back within {seconds:g} s of the restart")

    def _lose_awaited(self, member: Join, cause: str) -> None:
        del self._awaited[member.identity]
        self._members.part(member.identity, for_good=False)
        self._report_loss(aionet.PeerLost(f"lost {member.name}: {cause}", member.name, 0))

    async def _serve(self, conversation: Conversation) -> None:
        channel = conversation.channel
        member = self._members.join(channel.identity, channel.name)
        self._awaited.pop(member.identity, None)
        session = ServerSession(
            conversation,
            member,
            self._gates,
            self._journal,
            self._weights,
            self.status,
            self._settings,
            self._identity,
        )
        self._sessions.add(session)
        if self._is_winding_down:
            session.stop_drawing()
        if self._finished:
            session.finish()
        has_left, loss = False, None
        try:
            loss = await session.run()
            has_left = loss is None and channel.parser.ended
        finally:
            self._sessions.remove(session)
            may_go_on = self._closing and self._journal and member.identity > 0
            if has_left or self._finished or not may_go_on:
                self._members.part(member.identity, for_good=has_left)
        if loss is not None:
            self._report_loss(loss)

    def _report_loss(self, loss: aionet.PeerLost) -> None:
        if self._closing or self._finished:
            return
        _log.warning("client lost", client=loss.peer, reason=str(loss))
        if self._on_peer_lost is not None:
            try:
                self._on_peer_lost(loss)
            except Exception:
                _log.exception("on_peer_lost failed", client=loss.peer)


async def until_journal_fails(server: ReplayServer) -> None:
    await server._until_journal_fails()


def _check_journal(journal: object, folder: object, tables: Mapping[str, Table]) -> None:
    if not isinstance(journal, bool):
        raise TypeError(f"journal must be True or False, not {journal!r:.100}.")
    if journal and folder is None:
        raise ValueError("journal=True needs a folder for its files. Pass snapshot_dir= too.")
    if journal and len({id(table.buffer) for table in tables.values()}) < len(tables):
        raise ValueError(
            "two of these tables have the same buffer, which a journal could not follow. "
            "Give each its own."
        )


def _check_tables(tables: Mapping[str, Table]) -> dict[str, Table]:
    if not isinstance(tables, Mapping):
        raise TypeError('tables must map names to tables, as in {"replay": Table(buffer)}.')
    for name, table in tables.items():
        if not isinstance(table, Table):
            raise TypeError(
                f"table {name!r} is a {type(table).__name__}. Wrap a buffer as Table(buffer)."
            )
    return {check_name("a table", name): table for name, table in tables.items()}
