"""The server's end of one client's connection."""

from collections.abc import Callable, Mapping
from typing import Any

import aionet
from aionet._internal import (
    CALL_SLOTS,
    Answerer,
    ChannelSettings,
    Conversation,
    ProtocolError,
    Request,
    check_count,
    get_logger,
)
from rbcore.service._protocol import CALLER_ERRORS, pack_error
from rbcore.service._server.table_port import TablePort
from rbcore.service._table.draws import DRAWS
from rbcore.service._table.gate import Gate
from rbcore.service._weights import WeightStore

_log = get_logger(__name__)

# Each is a method of `TablePort`, of `Access` or of `ServerSession`. Every argument is untrusted.
PORT_OPERATIONS = frozenset({"open", "size", "get", "draw"})
CHANGE_OPERATIONS = frozenset({"update_priorities", "update", "delete", "clear"})
SESSION_OPERATIONS = frozenset({"latest", "status", "explain"})


class ServerSession:
    """Starts each message as it arrives, so one that need not wait is done before the next."""

    def __init__(
        self,
        conversation: Conversation,
        gates: Mapping[str, Gate],
        weights: WeightStore,
        server_status: Callable[[], dict[str, Any]],
        settings: ChannelSettings,
    ) -> None:
        self.channel = conversation.channel
        self._conversation = conversation
        self._gates, self._weights = gates, weights
        self._server_status, self._settings = server_status, settings
        # Both pools of calls, and for each table one that asks whether rows are held back.
        slots = 2 * CALL_SLOTS + len(gates)
        self._answerer = Answerer(conversation, self._start, _describe, slots=slots, copy=False)
        self._ports: dict[str, TablePort] = {}
        self._awaited_weights: list[str] = []
        self._finished = False

    async def run(self) -> aionet.PeerLost | None:
        """Serve the client until it goes, and return the loss unless it ended cleanly.

        However it ends, cancelling included, the client's streams are closed.
        """
        try:
            ending = await self._conversation.run(self._handle)
        finally:
            self._stop_serving()
        return ending if isinstance(ending, aionet.PeerLost) else None

    def finish(self) -> None:
        """Tell the client that the work is over. Nothing is sent, or taken, after that."""
        if not self._finished:
            self._finished = True
            self._stop_serving()
            self._conversation.post(("finished",))

    async def wait_until_gone(self) -> None:
        while self.channel.connected:
            await self.channel.progress.wait()

    def summary(self) -> dict[str, Any]:
        """This client's entry in the server's status."""
        stats, ports = self.channel.stats(), self._ports.values()
        return {
            "name": self.channel.name,
            "connected": stats.connected,
            "rows_inserted": sum(port.rows_inserted for port in ports),
            "rows_sampled": sum(port.access.rows_sampled for port in ports),
            "rows_waiting": sum(port.rows_waiting for port in ports),
            "bytes_received": stats.bytes_received,
            "bytes_sent": stats.bytes_sent,
            "queued_bytes": stats.queued_bytes,
            "waiting_for": [
                *(f"room in {port.name!r}" for port in ports if port.rows_waiting),
                *(f"a batch from {port.name!r}" for port in ports if port.open_draws),
                *(f"weights {name!r:.100}" for name in dict.fromkeys(self._awaited_weights)),
            ],
        }

    async def latest(self, name: str, newer_than: int, inherited: bool) -> tuple[Any, ...]:
        newer_than = check_count("newer_than", newer_than, least=0)
        if newer_than >= 1 << 62:
            raise ValueError(f"newer_than={newer_than} is no version. Pass one that latest gave.")
        self._awaited_weights.append(name)
        try:
            await self._weights.wait(name, newer_than, bool(inherited))
        finally:
            self._awaited_weights.remove(name)
        await self._conversation.until_idle()
        return tuple(self._weights.newest(name))

    async def status(self) -> dict[str, Any]:
        await self._conversation.until_idle()
        return self._server_status()

    async def explain(self, name: str | None) -> str:
        """Say what a table, or with None the weights, would keep a caller waiting for."""
        await self._conversation.until_idle()
        return self._weights.describe() if name is None else self._port(name).access.gate.describe()

    def _stop_serving(self) -> None:
        self._answerer.stop()  # before closing the ports, which may wake a draw
        log = _log.info if self._finished else _log.warning
        for port in self._ports.values():
            if rows := port.close():
                log(
                    "unconfirmed rows dropped", client=self.channel.name, table=port.name, rows=rows
                )

    def _handle(self, message: object) -> None:
        if self._finished:
            return
        match message:
            case (str("chunk"), str(name), int(count), list(arrays)):
                if name not in self._gates:
                    raise ProtocolError("it sent rows for a table that does not exist")
                self._port(name).receive(count, arrays)
            case _:
                self._answerer.handle(message)

    def _start(self, request: Request) -> None:
        operation, args = request.operation, request.args
        if operation in PORT_OPERATIONS:
            work = getattr(self._port(*args[:1]), operation)(*args[1:])
        elif operation in CHANGE_OPERATIONS:
            work = getattr(self._port(*args[:1]).access, operation)(*args[1:])
        elif operation in DRAWS:
            work = self._port(*args[:1]).draw_with_weights(operation, args[1:-2], *args[-2:])
        elif operation in SESSION_OPERATIONS:
            work = getattr(self, operation)(*args)
        else:
            raise ValueError(
                f"this server has no operation {operation!r:.100}. Upgrade the server."
            )
        request.answer_with(work, at_once=True)

    def _port(self, name: str) -> TablePort:
        if name not in self._ports:
            if name not in self._gates:
                known = ", ".join(map(repr, self._gates)) or "no tables"
                raise KeyError(f"there is no table {name!r:.100}. The server has {known}.")
            gate = self._gates[name]
            self._ports[name] = TablePort(name, gate, self._conversation, self._settings)
        return self._ports[name]


def _describe(request: Request, error: BaseException) -> tuple[str, str]:
    if not isinstance(error, CALLER_ERRORS):
        client = request.answerer.conversation.channel.name
        _log.error("a call failed", client=client, exc_info=error)
    return pack_error(error)
