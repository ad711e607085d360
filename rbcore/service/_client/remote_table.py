"""The client's end of one table. It checks what it is given as the table itself does."""

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any

from aionet._internal import Call, Signal
from rbcore import Batch
from rbcore._rows.checker import Checker
from rbcore.service._client.connection import Connection, Wait
from rbcore.service._client.fetcher import Fetcher
from rbcore.service._client.receipts import Receipt
from rbcore.service._client.writer import Writer
from rbcore.service._table.changes import Ids
from rbcore.service._table.draws import Draw, TakeRequest

# A call's arguments, and the rows that it outdates in prefetched batches, with None for all.
Checked = tuple[tuple[Any, ...], Ids | None]


class RemoteTable:
    """It has a `writer` from the first write on, and a `fetcher` from the first draw."""

    def __init__(
        self, name: str, connection: Connection, max_pending: int, prefetch: int, max_bytes: int
    ) -> None:
        self.name = name
        self.writer: Writer | None = None
        self.fetcher: Fetcher | None = None
        self._connection = connection
        self._max_pending, self._prefetch, self._max_bytes = max_pending, prefetch, max_bytes
        self._info: dict[str, Any] = {}
        self._checker: Checker | None = None
        self._line: deque[Signal] = deque()  # of the calls that have yet to be made

    async def open_writer(self, first: tuple[Any, Any, Any, bool], wait: Wait) -> Writer | None:
        """Return None if the table has no schema, and `first` has no rows to give it one."""
        async with self._turn(wait):
            checker = await self._open(wait)
            if not checker.has_schema:
                if (schema := checker.infer(*first)) is None:
                    return None
                is_plain = Checker(self._info["layout"] | {"schema": schema}).is_plain
                if not (is_plain or "any_data" in self._info):
                    raise ValueError(
                        "the server is too old for text, bfloat16 or variable fields. Upgrade it."
                    )
                await self._open(wait, schema)
            self._connection.caller.check()  # a writer that came after the end would never stop
            if self.writer is None:
                self.writer = Writer(
                    self.name, self._info, self._connection, self._max_pending, self._max_bytes
                )
            if self.fetcher is not None:
                self.fetcher.stop_prefetching()
            self._connection.pacer.reset()  # yielding now would let a later call pass these rows
            return self.writer

    async def describe(self, wait: Wait) -> dict[str, Any]:
        async with self._turn(wait):
            await self._open(wait, again=True)
        return self._info

    async def draw(
        self, draw: Draw, beta: float, wait: Wait, receipt: Receipt | None
    ) -> list[Batch]:
        fetcher = self.fetcher
        if fetcher is None or self._line:
            fetcher = await self.open_fetcher(wait)
        if isinstance(draw, TakeRequest):
            return draw.batches(await fetcher.take(draw, wait, receipt), beta)
        return draw.batches(await fetcher.draw(draw, wait, receipt), beta)

    async def open_fetcher(self, wait: Wait) -> Fetcher:
        async with self._turn(wait):
            if self.fetcher is None:
                await self._open(wait, again=True)
                # A client that also writes expects to draw what it has just flushed.
                prefetch = self._prefetch if self.writer is None else 0
                self.fetcher = Fetcher(
                    self.name, self._info, self._connection, prefetch, self._max_bytes
                )
            return self.fetcher

    async def call(
        self, operation: str, wait: Wait, check: Callable[[Checker], Checked] | None = None
    ) -> Any:
        """Make any other call, with the arguments that `check` gives."""
        connection, checker = self._connection, self._checker
        if not self._line and checker and checker.has_schema and connection.has_slot(operation):
            args, outdated = ((), None) if check is None else check(checker)
            call = await connection.submit(wait, operation, *args)  # which has no need to wait
        else:
            async with self._turn(wait):
                args, outdated = ((), None) if check is None else check(await self._open(wait))
                call = await connection.submit(wait, operation, *args)

        def discard(_: Call) -> None:
            if self.fetcher is not None and (outdated is None or len(outdated)):
                self.fetcher.discard(outdated)

        if operation != "size":
            call.on_done.append(discard)  # even if nobody waits for it by then
        return await connection.outcome(call, wait)

    def restart(self, info: dict[str, Any] | None) -> None:
        """Go on with a server that does not know this client. Without `info`, ask again later."""
        if info is None:
            self._checker = None
            return
        self._take(info)
        if self.fetcher is not None:
            self.fetcher.restart(info)

    async def _open(self, wait: Wait, schema: Any = None, *, again: bool = False) -> Checker:
        """Ask for the table's description, unless it is known and can no longer change."""
        if again or self._checker is None or not self._checker.has_schema:
            return self._take(await self._connection.call(wait, "open", schema))
        return self._checker

    def _take(self, info: dict[str, Any]) -> Checker:
        self._info, self._checker = info, Checker(info["layout"])
        return self._checker

    @contextlib.asynccontextmanager
    async def _turn(self, wait: Wait) -> AsyncIterator[None]:
        """Keeps calls in order while one of them waits for the description, or for a slot."""
        self._line.append(ticket := Signal())
        try:
            await self._connection.until(lambda: self._line[0] is ticket, ticket, wait)
            yield
        finally:
            self._line.remove(ticket)
            if self._line:
                self._line[0].notify()
