"""Serves tables and published weights to replay clients."""

import asyncio
from collections.abc import Callable, Mapping
from ssl import SSLContext
from types import TracebackType
from typing import Any, Self

import aionet
from aionet._channel import Channel
from aionet._listener import Listener
from aionet._log import get_logger
from aionet._pacer import Pacer
from aionet._settings import MAX_MESSAGE_BYTES, PEER_TIMEOUT, QUEUE_BYTES, Settings
from aionet._tasks import Tasks
from rbcore.service._checks import check_name
from rbcore.service._protocol import SERVICE
from rbcore.service._session import Session
from rbcore.service._table import Table
from rbcore.service._weights import WeightStore, freeze

_log = get_logger(__name__)


class ReplayServer:
    """Serves named tables, and published weights, while its `async with` block runs.

    Entering raises `OSError` if the address cannot be bound. On leaving, connected clients get
    `aionet.PeerLost`; the tables stay usable.

    Args:
        address: `tcp://host:port` or `unix://path`. Port 0 picks a free one.
        tables: the tables, by the names that clients use.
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
        on_peer_lost: Callable[[aionet.PeerLost], object] | None = None,
        queue_bytes: int = QUEUE_BYTES,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        peer_timeout: float = PEER_TIMEOUT,
        token: str | None = None,
        ssl: SSLContext | None = None,
    ) -> None:
        self._tables = _check_tables(tables)
        self._on_peer_lost = on_peer_lost
        self._settings = Settings(
            queue_bytes=queue_bytes,
            max_message_bytes=max_message_bytes,
            peer_timeout=peer_timeout,
            token=token,
            ssl=ssl,
        )
        self._listener = Listener(address, self._settings, service=SERVICE, on_channel=self._accept)
        self._weights = WeightStore()
        self._tasks = Tasks()
        self._pacer = Pacer()
        self._entered = False
        self._closing = False

    @property
    def address(self) -> str:
        """The address for clients, with the port that was bound."""
        return self._listener.address

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a ReplayServer runs once. Make a new one for the same tables.")
        self._entered = True
        await self._listener.open()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._closing = True
        try:
            await self._listener.close(error)
        finally:
            await self._tasks.close()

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

    def _accept(self, channel: Channel) -> None:
        self._tasks.spawn(self._serve(channel))

    async def _serve(self, channel: Channel) -> None:
        loss = await Session(channel, self._tables, self._weights, self._settings).run()
        if loss is None or self._closing:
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
