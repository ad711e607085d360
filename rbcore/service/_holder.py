"""One way to take and acknowledge rows, from a table or through either client, for a run."""

from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

import numpy as np

import aionet
from aionet._internal import check_amount
from rbcore import Batch
from rbcore.service._client.blocking import BlockingReplayClient
from rbcore.service._client.client import ReplayClient
from rbcore.service._client.receipts import Receipt
from rbcore.service._client.shards.client import ShardedClient
from rbcore.service._table.changes import Ids
from rbcore.service._table.draws import Draw, TakeRequest, WindowDraw
from rbcore.service._table.ids import FIRST_TAGGED, Tag
from rbcore.service._table.table import Table

_T = TypeVar("_T")


class QueueFacts(NamedTuple):
    size: int
    lease: float | None
    journalled: bool
    group_size: int | None = None  # None unless it is a `RolloutQueue`
    max_lag: int | None = None


class Holder:
    """Await it on the loop of a `Table` or a `ReplayClient`; for a blocking client, on any."""

    def __init__(self, source: Table | ReplayClient | BlockingReplayClient, table: str | None):
        self._thread = source._thread if isinstance(source, BlockingReplayClient) else None
        self._source = source._client if isinstance(source, BlockingReplayClient) else source
        self._name = table or ""
        self._table = () if table is None else (table,)
        self._tenure: object = None

    @property
    def is_sharded(self) -> bool:
        return isinstance(self._source, ShardedClient)

    async def describe(self) -> QueueFacts | None:
        """Return None if the table cannot lease rows. `check` counts from this moment."""
        source = self._source
        if isinstance(source, Table):
            self._tenure, queue = source._contents.journal, source._gate.queue
            if queue is None:
                return None
            size = queue.size or source.buffer.capacity
            return QueueFacts(size, queue.lease, self._tenure is not None, **source._gate.facts())
        facts = (await self._run(source._describe, self._name)).get("queue")
        self._tenure, journalled = source._standing()
        if facts is None:
            return None
        more = facts.get("group_size"), facts.get("max_lag")
        return QueueFacts(facts["size"], facts["lease"], journalled, *more)

    def describe_blocking(self) -> QueueFacts | None:
        """Like `describe`, for a blocking client and without a loop."""
        assert self._thread is not None
        return self._thread.call(Holder(self._source, self._name).describe)

    async def take(self, count: int, max_tokens: int | None = None) -> Batch:
        if isinstance(self._source, Table):
            return await self._source.take(count, max_tokens=max_tokens)
        return await self._receive(self._source, TakeRequest.of(count, max_tokens), 0.0)

    async def sample(self, count: int, beta: float) -> Batch:
        if isinstance(self._source, Table):
            return await self._source.sample(count, beta=beta)
        return await self._receive(self._source, Draw.of(count, True), check_amount("beta", beta))

    async def sample_windows(self, count: int, beta: float, **options: Any) -> Batch:
        """`options` are the keywords of the source's own call."""
        if isinstance(self._source, Table):
            return await self._source.sample_windows(count, beta=beta, **options)
        defaults = {"by": None, "pad": False, "replace": True}
        draw = WindowDraw.of(count, **defaults | options)
        return await self._receive(self._source, draw, check_amount("beta", beta))

    async def update_priorities(self, ids: Any, priorities: Any) -> None:
        await self._run(self._source.update_priorities, *self._table, ids, priorities)

    def as_served(self, ids: Ids) -> Ids:
        """Return the ids that clients know these rows by, which name no other table's rows."""
        tag = self._local_tag()
        return ids if tag is None else tag.apply(ids)

    async def ack(self, ids: Any) -> None:
        """Remove rows, by their ids from `take` or from any holder's `as_served`."""
        if (tag := self._local_tag()) is not None:
            ids = np.asarray(ids, np.int64)
            ids = np.where(ids >= FIRST_TAGGED, tag.remove(ids), ids)
        await self._run(self._source.ack, *self._table, ids)

    async def release(self, ids: Any) -> None:
        await self._run(self._source.release, *self._table, ids)

    async def release_all(self) -> None:
        if isinstance(source := self._source, Table):
            await source._change(None, source._access.release_all)
        else:
            await self._run(source._release_all, self._name)

    def check(self) -> None:
        """From any thread: raise `PeerLost` if the leases are known to have gone back."""
        if isinstance(source := self._source, Table):
            if self._tenure is not None and source._contents.journal is not self._tenure:
                raise aionet.PeerLost("the server that kept this table's journal has closed", "", 0)
        else:
            source._check_tenure(self._tenure)

    async def verify(self) -> None:
        """Like `check`, but ask the server first."""
        if not isinstance(self._source, Table):
            await self._run(self._source.size, self._name)
        self.check()

    def _local_tag(self) -> Tag | None:
        return self._source._gate.tag if isinstance(self._source, Table) else None

    async def _run(self, function: Callable[..., Coroutine[Any, Any, _T]], *args: Any) -> _T:
        if self._thread is None:
            return await function(*args)
        return await self._thread.call_from_loop(function, *args)

    async def _receive(self, client: ReplayClient, draw: Draw, beta: float) -> Batch:
        receipt = Receipt()
        try:
            given = None if self._thread is None else receipt
            batches = await self._run(client._draw, self._name, draw, beta, None, given)
        except BaseException:
            receipt.arrived = False
            raise
        receipt.arrived = True
        return batches[0]
