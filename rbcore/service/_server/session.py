"""The server's end of one client's connection."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import numpy as np

import aionet
from aionet._internal import Channel, ChannelSettings, Tasks, get_logger
from rbcore.service._outbox import Outbox
from rbcore.service._protocol import CALL_SLOTS, CALLER_ERRORS, Message, pack_error
from rbcore.service._server.intake import Intake, Violation
from rbcore.service._server.operations import Operations
from rbcore.service._table.table import Table
from rbcore.service._weights import WeightStore

_log = get_logger(__name__)


class Session:
    def __init__(
        self,
        channel: Channel,
        tables: Mapping[str, Table],
        weights: WeightStore,
        status: Callable[[], dict[str, Any]],
        settings: ChannelSettings,
    ) -> None:
        self._channel = channel
        self._settings = settings
        self._outbox = Outbox(channel, self._report_unsendable)
        self._operations = Operations(channel.name, tables, weights, status, settings, self._outbox)
        self._intakes: dict[str, Intake] = {}
        self._calls: dict[int, tuple[asyncio.Task[None], int]] = {}
        self._argument_bytes = 0
        self._delayed: dict[int, Table] = {}  # the calls that wait for a snapshot to end
        # Both kinds of call slot, and a "rejected" and a "written" for each table.
        self._max_owed = 2 * CALL_SLOTS + 2 * len(tables)
        self._tasks = Tasks()
        self._finished = False

    async def run(self) -> aionet.PeerLost | None:
        """Serve the client until it goes, and return the loss unless it ended cleanly.

        However it ends, cancelling included, the client's streams are closed.
        """
        self._tasks.spawn(self._outbox.run())
        try:
            while True:
                self._handle(await self._channel.recv())
        except aionet.PeerLost:
            return self._channel.failure
        except aionet.Error:  # the client has ended its stream, or the server is closing
            return None
        except Violation as violation:
            self._channel.abort(f"the client broke the replay protocol: {violation}")
            return self._channel.failure
        except Exception as error:
            _log.exception("serving a client failed", client=self._channel.name)
            self._channel.abort(f"the replay server failed with {error!r}")
            return self._channel.failure
        finally:
            self._stop_serving()
            # The collector counts objects, not bytes: cycles would pin many clients' buffers.
            self._outbox.close()
            self._operations.instant.clear()
            self._operations.deferred.clear()
            await self._tasks.close()

    def finish(self) -> None:
        """Tell the client that the work is over. Nothing is sent, or taken, after that."""
        if not self._finished:
            self._finished = True
            self._stop_serving()
            self._outbox.put(("finished",))

    async def wait_until_gone(self) -> None:
        while self._channel.connected:
            await self._channel.progress.wait()

    def status(self) -> dict[str, Any]:
        stats = self._channel.stats()
        intakes = self._intakes.values()
        held = [f"room in {name!r}" for name, each in self._intakes.items() if each.rows_waiting]
        return {
            "name": self._channel.name,
            "connected": stats.connected,
            "rows_inserted": sum(intake.rows_inserted for intake in intakes),
            "rows_sampled": self._operations.rows_sampled,
            "rows_waiting": sum(intake.rows_waiting for intake in intakes),
            "bytes_received": stats.bytes_received,
            "bytes_sent": stats.bytes_sent,
            "queued_bytes": stats.queued_bytes,
            "waiting_for": [*held, *self._operations.waiting_for],
        }

    def _stop_serving(self) -> None:
        for task, _ in self._calls.values():
            task.cancel()  # before closing the intakes, which may wake a draw
        self._calls.clear()
        intakes, self._intakes = self._intakes, {}
        log = _log.info if self._finished else _log.warning
        for name, intake in intakes.items():
            if rows := intake.close():
                log("unconfirmed rows dropped", client=self._channel.name, table=name, rows=rows)

    def _handle(self, message: object) -> None:
        if self._finished:
            return
        match message:
            case (str("chunk"), str(name), int(count), list(arrays)):
                self._intake(name).receive(count, arrays)
            case (str("call"), int(number), str(operation), tuple(args)):
                self._start(number, operation, args)
            case (str("withdraw"), int(number)):
                if number in self._calls:
                    self._forget(number).cancel()
                    self._outbox.put(("result", number, None))
            case _:
                raise Violation("it sent a message of an unknown form")

    def _intake(self, name: str) -> Intake:
        if name not in self._intakes:
            try:
                table = self._operations.table(name)
            except KeyError:
                raise Violation("it sent rows for a table that does not exist") from None
            self._intakes[name] = Intake(
                name, table, self._channel.name, self._outbox, self._settings.queue_bytes
            )
        return self._intakes[name]

    def _start(self, number: int, operation: str, args: tuple[Any, ...]) -> None:
        if len(self._calls) + len(self._outbox) >= self._max_owed:
            raise Violation("it has too many calls open")
        if number in self._calls:
            raise Violation("it reused the number of an open call")
        if instant := self._operations.instant.get(operation):
            table = self._operations.changed_table(operation, args)
            # A change must not overtake those that a snapshot has delayed.
            if table is not None and (table._paused or table in self._delayed.values()):
                self._delay(number, table, instant, args)
                return
            try:
                self._outbox.put(("result", number, instant(*args)))
            except Exception as error:
                self._fail(number, error)
        elif deferred := self._operations.deferred.get(operation):
            self._defer(number, deferred, args, _held_bytes(args))
        else:
            text = f"this server has no operation {operation!r:.100}. Upgrade the server."
            self._fail(number, ValueError(text))

    def _delay(
        self, number: int, table: Table, operation: Callable[..., Any], args: tuple[Any, ...]
    ) -> None:
        async def after_the_snapshot(*args: Any) -> Any:
            await table._until_resumed()
            return operation(*args)

        self._defer(number, after_the_snapshot, args, _tree_bytes(args))
        if number in self._calls:
            self._delayed[number] = table

    def _defer(
        self,
        number: int,
        operation: Callable[..., Awaitable[Any]],
        args: tuple[Any, ...],
        size: int,
    ) -> None:
        if self._argument_bytes + size > self._settings.max_message_bytes:
            self._fail(number, ValueError("this client's open calls exceed max_message_bytes."))
            return
        self._argument_bytes += size
        self._calls[number] = self._tasks.spawn(self._answer(number, operation, args)), size

    async def _answer(
        self, number: int, operation: Callable[..., Awaitable[Any]], args: tuple[Any, ...]
    ) -> None:
        try:
            result = await operation(*args)
        except Exception as error:
            self._forget(number)
            self._fail(number, error)
        else:
            self._forget(number)
            self._outbox.put(("result", number, result))

    def _forget(self, number: int) -> asyncio.Task[None]:
        task, size = self._calls.pop(number)
        self._argument_bytes -= size
        self._delayed.pop(number, None)
        return task

    def _fail(self, number: int, error: Exception) -> None:
        if not isinstance(error, CALLER_ERRORS):
            _log.error("a call failed", client=self._channel.name, exc_info=error)
        self._outbox.put(("error", number, *pack_error(error)))

    def _report_unsendable(self, message: Message, error: Exception) -> None:
        if message[0] == "result":
            self._fail(message[1], error)
        else:
            self._channel.abort(f"the replay server could not answer: {error}")


def _held_bytes(args: tuple[Any, ...]) -> int:
    """How much memory a deferred call's arguments keep in use while it waits."""
    size = 0
    for arg in args:
        if isinstance(arg, np.ndarray):
            size += arg.nbytes
        elif isinstance(arg, str):
            size += len(arg)
        elif isinstance(arg, int):
            size += arg.bit_length() // 8
        elif isinstance(arg, tuple) and all(isinstance(key, str) for key in arg):
            size += _tree_bytes(arg)
        elif arg is not None:
            raise Violation(f"it passed a {type(arg).__name__} to a call")
    return size + max(0, len(args) - 8) * 128


def _tree_bytes(tree: Any) -> int:
    if isinstance(tree, dict):
        tree = [*tree, *tree.values()]
    if isinstance(tree, list | tuple):
        return 64 + sum(map(_tree_bytes, tree))
    return tree.nbytes + 128 if isinstance(tree, np.ndarray) else sys.getsizeof(tree)
