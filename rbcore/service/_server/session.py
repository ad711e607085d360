"""The server's end of one client's connection."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping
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
    unshared,
)
from rbcore.service._journal.journal import Journal
from rbcore.service._protocol import CALLER_ERRORS, pack_error
from rbcore.service._server.members import Join
from rbcore.service._server.table_port import TablePort
from rbcore.service._server.weight_port import WeightPort
from rbcore.service._table.changes import NO_CALL
from rbcore.service._table.draws import DRAWS
from rbcore.service._table.gate import Gate
from rbcore.service._table.ids import MOST_SHARDS
from rbcore.service._weights.store import WeightStore

_log = get_logger(__name__)

# Each is a method of `TablePort`, `Access`, `WeightPort` or `ServerSession`, and trusts no input.
PORT_OPERATIONS = frozenset(
    {"open", "size", "get", "ids", "priorities", "as_added", "settle", "recall", "refund"}
    | {"ticket", "offer", "await_offer"}
)
DRAW_OPERATIONS = frozenset({"draw", "take", "reserve"})
CHANGE_OPERATIONS = frozenset(
    {"update_priorities", "update", "delete", "clear", "ack", "release", "release_all"}
)
WEIGHT_OPERATIONS = frozenset(
    {"latest", "weights", "piece", "share", "drop", "draft", "upload", "publish"}
)
SESSION_OPERATIONS = frozenset({"join", "status", "explain", "version"})

# With a journal, these are answered only once all that came before is on disk. The first kind
# promises just that. The second keeps its place behind the first, or tells of what is on its way.
_PROMISES = CHANGE_OPERATIONS - {"update_priorities"} | {"settle"}
_FOLLOWERS = frozenset({"join", "open", "explain"})


class ServerSession:
    """Starts each message as it arrives, so one that need not wait is done before the next."""

    def __init__(
        self,
        conversation: Conversation,
        member: Join,
        gates: Mapping[str, Gate],
        journal: Journal | None,
        weights: WeightStore,
        server_status: Callable[[], dict[str, Any]],
        settings: ChannelSettings,
        server: int,
    ) -> None:
        self.channel = conversation.channel
        self.member = member
        self._conversation, self._journal = conversation, journal
        self._gates, self._weights = gates, weights
        self._server_status, self._settings = server_status, settings
        # Both pools of calls, and for each table one that asks whether rows are held back. A client
        # with an identity also has calls that follow from its draws, made or still open.
        slots = (4 if member.identity > 0 else 2) * CALL_SLOTS + len(gates)
        self._answerer = Answerer(conversation, self._start, _describe, slots=slots, copy=False)
        self._server = server
        self._shard: int | None = None  # this server's number among the client's
        self._ports: dict[str, TablePort] = {}
        self._weight_port = WeightPort(weights, conversation)
        self._finished = self._is_closing = False

    async def run(self) -> aionet.PeerLost | None:
        """Serve the client until it goes, and return the loss unless it ended cleanly."""
        try:
            ending = await self._conversation.run(self._handle)
        finally:
            self._stop_serving()
            self._weight_port.close()
            for port in self._ports.values():
                port.let_go()
        return ending if isinstance(ending, aionet.PeerLost) else None

    def stop_drawing(self) -> None:
        self._is_closing = True
        for port in self._ports.values():
            port.is_closing = True

    def report_failure(self) -> None:
        """Tell the client that the journal has failed."""
        assert self._journal is not None
        if self.member.identity > 0 and not self._finished:
            self._conversation.post(("failed", str(self._journal.failure)))
        for port in self._ports.values():
            port.refuse_unconfirmed()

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
                *(f"weights {name!r:.100}" for name in dict.fromkeys(self._weight_port.awaited)),
            ],
        }

    async def join(self, shard: int | None = None) -> dict[str, Any]:
        """A client that finds the same `membership` as in its last session can go on from that."""
        more = {}
        if shard is not None:
            self._shard = check_count("shard", shard, least=0, most=MOST_SHARDS - 1)
            self._weight_port.renumbers = False
            tables = {name: _likeness(gate) for name, gate in self._gates.items()}
            more = {"server": self._server, "tables": tables}
        if self._journal is not None and self._journal.failure is not None:
            self.report_failure()
        return {
            "membership": self.member.owner,
            "journal": self._journal is not None,
            "pieces": True,
            **more,
        }

    async def version(self, name: str) -> int:
        return self._weights.version(name)

    async def status(self) -> dict[str, Any]:
        await self._conversation.until_idle()
        return self._server_status()

    async def explain(self, name: str | None) -> str:
        """Say what a table, or with None the weights, would keep a caller waiting for."""
        await self._conversation.until_idle()
        return self._weights.describe() if name is None else self._port(name).access.gate.describe()

    def _stop_serving(self) -> None:
        self._answerer.stop()  # before closing the ports, which may wake a draw
        will_send_again = self._is_closing and self._journal and self.member.identity > 0
        log = _log.info if self._finished or will_send_again else _log.warning
        for port in self._ports.values():
            if rows := port.close():
                log(
                    "unconfirmed rows dropped", client=self.channel.name, table=port.name, rows=rows
                )

    def _handle(self, message: object) -> None:
        if self._finished:
            # Nothing else is taken now, but rows that the client has had must not come back.
            match message:
                case (str("call"), _, str("settle"), (str(name), int(call), bool(delivered))):
                    with contextlib.suppress(KeyError):
                        self._conversation.tasks.start(self._ports[name].settle(call, delivered))
            return
        match message:
            # Class patterns would cost every message a microsecond or two more.
            case (kind, table, count, arrays) if (
                type(kind) is str
                and type(table) is str
                and kind == "chunk"
                and isinstance(count, int)
                and type(arrays) is list
            ):
                if table not in self._gates:
                    raise ProtocolError("it sent rows for a table that does not exist")
                self._port(table).receive(count, arrays)
            case _:
                self._answerer.handle(message)

    def _start(self, request: Request) -> None:
        operation, args, call = request.operation, unshared(request.args), request.number
        # After a restart, a client of version 1 opens its tables again under the number -1.
        if not 0 <= call <= 1 << 62 and (operation, call) != ("open", -1):
            raise ValueError(f"a call's number must be from 0 to 2**62, not {call}.")
        port = None
        if operation in DRAW_OPERATIONS:
            work = getattr(port := self._port(*args[:1]), operation)(*args[1:], call=call)
        elif operation in PORT_OPERATIONS:
            work = getattr(self._port(*args[:1]), operation)(*args[1:])
        elif operation in CHANGE_OPERATIONS:
            # Only a client that can outlive a restart ever sends a change twice.
            call = call if self._journal and self.member.identity > 0 else NO_CALL
            work = getattr(self._port(*args[:1]).access, operation)(*args[1:], call=call)
        elif operation in DRAWS:
            port = self._port(*args[:1])
            work = port.draw_with_weights(operation, args[1:-2], *args[-2:], call=call)
        elif operation in WEIGHT_OPERATIONS:
            work = getattr(self._weight_port, operation)(*args)
        elif operation in SESSION_OPERATIONS:
            work = getattr(self, operation)(*args)
        else:
            raise ValueError(
                f"this server has no operation {operation!r:.100}. Upgrade the server."
            )
        if self._journal is not None:
            work = self._hold_answer(request, work, port, self._journal)
        request.answer_with(work, at_once=True)

    async def _hold_answer(
        self, request: Request, work: Awaitable[object], port: TablePort | None, journal: Journal
    ) -> object:
        value = await work
        if port is not None and request.number in port.unsynced:
            is_promise = port.access.gate.consumes
        elif (is_promise := request.operation in _PROMISES) or request.operation in _FOLLOWERS:
            port = None
        else:
            return value
        request.is_committed = True
        journal.after_sync(functools.partial(_answer, request, value, port, journal, is_promise))
        return None

    def _port(self, name: str) -> TablePort:
        if name not in self._ports:
            if name not in self._gates:
                known = ", ".join(map(repr, self._gates)) or "no tables"
                raise KeyError(f"there is no table {name!r:.100}. The server has {known}.")
            port = TablePort(
                name,
                self._gates[name],
                self.member,
                self._conversation,
                self._settings,
                self._shard,
            )
            self._ports[name], port.is_closing = port, self._is_closing
        return self._ports[name]


def _likeness(gate: Gate) -> dict[str, Any]:
    """What the tables of all shards must share. Their sizes and limits may differ."""
    buffer, core = gate.contents.buffer, gate.contents.core
    return {
        "kind": core.description()["kind"],
        **{name: value for name, value in core.settings().items() if name != "capacity"},
        "schema": core.description()["schema"],
        "sampler": repr(buffer.sampler),
        "limiter": type(gate.limiter).__name__,
        "at_random": core.draws_at_random,
        "rollouts": bool(gate.facts()),
    }


def _answer(
    request: Request, value: object, port: TablePort | None, journal: Journal, is_promise: bool
) -> None:
    if port is not None:
        del port.unsynced[request.number]
    if journal.failure is None or not is_promise:
        request.answer(value)
    elif request.operation != "settle":  # which stays open, and so goes to the next server
        request.fail(journal.failure)


def _describe(request: Request, error: BaseException) -> tuple[str, str]:
    if not isinstance(error, (*CALLER_ERRORS, aionet.Error)):
        client = request.answerer.conversation.channel.name
        _log.error("a call failed", client=client, exc_info=error)
    return pack_error(error)
