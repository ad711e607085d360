"""Serves tables and published weights to replay clients."""

import asyncio
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from ssl import SSLContext
from types import TracebackType
from typing import Any, Self

import aionet
from aionet._internal import (
    MAX_MESSAGE_BYTES,
    PEER_TIMEOUT,
    QUEUE_BYTES,
    ChannelSettings,
    Conversation,
    Host,
    Pacer,
    Tasks,
    check_amount,
    check_name,
    check_timeout,
    get_logger,
    time_limit,
    to_the_end,
)
from rbcore.service._protocol import SERVICE
from rbcore.service._server.session import ServerSession
from rbcore.service._server.snapshots import Snapshots
from rbcore.service._server.status import Meter
from rbcore.service._table.table import Table
from rbcore.service._weights import WeightStore, freeze

_log = get_logger(__name__)


class ReplayServer:
    """Serves named tables, and published weights, while its `async with` block runs.

    Entering raises `OSError` if the address cannot be bound or another server has `snapshot_dir`,
    and `rbcore.SnapshotError` if the snapshot there is damaged or does not fit the tables. After
    leaving, the tables stay usable. Clients then wait `peer_timeout` for another server at this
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
        on_peer_lost: called with the `aionet.PeerLost` of each client that did not end cleanly,
            once its streams are closed. The error's `peer` is the client's name.
        queue_bytes: the bound on each of a client's queues: incoming messages, outgoing
            messages, and the rows that each table's limiter holds back.
        max_message_bytes: the largest chunk, batch or set of weights.
        peer_timeout: how many seconds a client with a broken connection has to come back.
        token: a secret that clients must know.
        ssl: a server-side context, for TLS.
    """

    def __init__(
        self,
        address: str,
        tables: Mapping[str, Table],
        *,
        snapshot_dir: str | os.PathLike[str] | None = None,
        snapshot_interval: float = 300.0,
        on_peer_lost: Callable[[aionet.PeerLost], object] | None = None,
        queue_bytes: int = QUEUE_BYTES,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        peer_timeout: float = PEER_TIMEOUT,
        token: str | None = None,
        ssl: SSLContext | None = None,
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
        )
        self._host = Host(address, self._settings, SERVICE, self._serve)
        self._weights = WeightStore()
        interval = check_amount("snapshot_interval", snapshot_interval) or None
        self._snapshots = None
        if snapshot_dir is not None:
            self._snapshots = Snapshots(snapshot_dir, interval, self._gates, self._weights)
        self._meter = Meter(self._tables)
        self._sessions: set[ServerSession] = set()
        self._tasks = Tasks()
        self._pacer = Pacer()
        self._entered = False
        self._serving = False
        self._finished = False
        self._closing = False

    @property
    def address(self) -> str:
        """The address for clients, with the port that was bound."""
        return self._host.address

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a ReplayServer runs once. Make a new one for the same tables.")
        self._entered = True
        try:
            if self._snapshots is not None:
                await self._snapshots.open()
            for gate in self._gates.values():
                await gate.begin_serving()
            await self._host.open()
        except BaseException:
            if self._snapshots is not None:
                self._snapshots.abandon()
            raise
        self._serving = True
        self._meter.start()
        self._tasks.spawn(self._meter.run())
        if self._snapshots is not None:
            self._tasks.spawn(self._snapshots.run())
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._closing = True
        try:
            await self._host.close(error)
        finally:
            await to_the_end(self._shut_down(failing=error is not None))

    async def _shut_down(self, failing: bool) -> None:
        self._serving = False
        await self._tasks.close()
        if self._snapshots is not None:
            try:
                await self._snapshots.save()
            except Exception:
                if not failing:  # else it is in the log, and must not hide the block's own error
                    raise
            finally:
                self._snapshots.release()

    async def finish(self, *, timeout: float | None = None) -> None:
        """Tell all clients that the work is over, and return once the connected ones have heard.

        Their calls raise `ServerFinished`, waiting ones too, and so do those of clients that come
        later. No more of their rows go in. The tables stay usable in this process.

        Cancelling it stops only the waiting.

        Raises:
            TimeoutError: some client had not heard after `timeout` seconds.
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

        Each table pauses while it is written, and nothing else does. Meanwhile, a direct call on
        its buffer would block the loop. Cancelling it waits for a save that has begun.

        Raises:
            OSError: it could not be written. The last snapshot is whole.
        """
        if self._snapshots is None:
            raise RuntimeError("this ReplayServer has nowhere to save to. Pass snapshot_dir=.")
        if not self._serving:
            raise RuntimeError("this ReplayServer is not running. Save inside its `async with`.")
        await self._snapshots.save()
        return self._snapshots.path

    def status(self) -> dict[str, Any]:
        """Return sizes, rates, memory, clients and who waits for whom, as data for JSON.

        Rates are in rows a second, over about the last ten seconds. docs/service.md lists the
        keys; later releases may add more.
        """
        clients = [session.summary() for session in self._sessions]
        return {
            "address": self.address,
            **self._meter.status(),
            "clients": sorted(clients, key=lambda client: client["name"]),
            "weights": dict(self._weights.versions),
            "snapshots": None if self._snapshots is None else self._snapshots.status(),
        }

    async def publish(self, name: str, weights: Any) -> int:
        """Make a copy of `weights` the newest version under `name`, and return its number.

        Weights are anything that `aionet` can send, such as a `state_dict()`, on any device.
        Versions count from 1. It never waits for clients: a slow one skips versions.

        Cancelling it publishes nothing.

        Raises:
            TypeError: the weights hold something that cannot be sent.
            ValueError: they are larger than `max_message_bytes`.
        """
        name = check_name("the weights", name)
        if self._closing:
            raise RuntimeError("this ReplayServer has closed. Publish inside its `async with`.")
        if self._pacer.due():
            await asyncio.sleep(0)
            self._pacer.reset()
        version = self._weights.version(name) + 1
        published = freeze(version, weights, self._settings.max_message_bytes)
        self._weights.put(name, published)
        return version

    async def _serve(self, conversation: Conversation) -> None:
        channel = conversation.channel
        session = ServerSession(
            conversation, self._gates, self._weights, self.status, self._settings
        )
        self._sessions.add(session)
        if self._finished:
            session.finish()
        try:
            loss = await session.run()
        finally:
            self._sessions.remove(session)
        if loss is None or self._closing or self._finished:
            return
        _log.warning("client lost", client=channel.name, reason=str(loss))
        if self._on_peer_lost is not None:
            try:
                self._on_peer_lost(loss)
            except Exception:
                _log.exception("on_peer_lost failed", client=channel.name)


def _check_tables(tables: Mapping[str, Table]) -> dict[str, Table]:
    if not isinstance(tables, Mapping):
        raise TypeError('tables must map names to tables, as in {"replay": Table(buffer)}.')
    for name, table in tables.items():
        if not isinstance(table, Table):
            raise TypeError(
                f"table {name!r} is a {type(table).__name__}. Wrap a buffer as Table(buffer)."
            )
    return {check_name("a table", name): table for name, table in tables.items()}
