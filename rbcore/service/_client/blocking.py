"""The replay client for code that has no event loop."""

from collections.abc import Iterator, Mapping, Sequence
from ssl import SSLContext
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aionet._internal import (
    CONNECT_TIMEOUT,
    PEER_TIMEOUT,
    QUEUE_BYTES,
    LoopThread,
    check_amount,
    check_name,
    check_timeout,
)
from rbcore import Batch
from rbcore.service._client.client import ReplayClient
from rbcore.service._client.receipts import Receipt
from rbcore.service._help import explained_by
from rbcore.service._table.draws import Draw, GroupDraw, TakeRequest, WindowDraw
from rbcore.service._weights.limits import DEFAULT_MESSAGE_BYTES
from rbcore.service._weights.thawing import Filling

_EVERY_CALL = """
Raises:
    KeyboardInterrupt: Ctrl-C, which cancels the call.
"""


@explained_by(ReplayClient, _EVERY_CALL)
class BlockingReplayClient:
    """A `ReplayClient` for a plain `with` block: the same arguments and calls, without `await`.

    It has one thread of its own, which ends with the block. Threads may share it, but a forked
    child must make its own. Ctrl-C interrupts any wait, and cancels the call, unless that has
    just completed. The rows of an interrupted draw or `take` are never lost. Entering, leaving
    and restarts of the server are as for `ReplayClient`.

    It raises `RuntimeError` rather than block the event loop that runs its own server.

    Example::

        import asyncio

        import rbcore
        from rbcore.service import BlockingReplayClient, ReplayServer, Table

        def act(address):
            with BlockingReplayClient(address) as client:
                client.add("replay", {"reward": 1.0})

        tables = {"replay": Table(rbcore.ReplayBuffer(1000))}
        async with ReplayServer("tcp://127.0.0.1:0", tables) as server:
            await asyncio.to_thread(act, server.address)
    """

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        name: str | None = None,
        max_pending_rows: int = 8192,
        prefetch: int = 2,
        queue_bytes: int = QUEUE_BYTES,
        max_message_bytes: int = DEFAULT_MESSAGE_BYTES,
        connect_timeout: float = CONNECT_TIMEOUT,
        peer_timeout: float = PEER_TIMEOUT,
        token: str | None = None,
        ssl: SSLContext | None = None,
        shared_memory: bool = True,
        max_weight_bytes: int | None = None,
    ) -> None:
        self._client = ReplayClient(
            address,
            name=name,
            max_pending_rows=max_pending_rows,
            prefetch=prefetch,
            queue_bytes=queue_bytes,
            max_message_bytes=max_message_bytes,
            connect_timeout=connect_timeout,
            peer_timeout=peer_timeout,
            token=token,
            ssl=ssl,
            shared_memory=shared_memory,
            max_weight_bytes=max_weight_bytes,
        )
        self._writers = self._client._writers
        self._subscriber = self._client._subscriber
        addresses = [address] if isinstance(address, str) else address
        self._thread = LoopThread(
            self._client, addresses, "BlockingReplayClient", "the Table or a ReplayClient"
        )
        self._call = self._thread.call

    def __enter__(self) -> Self:
        self._thread.enter()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._thread.leave(error)

    def add(
        self,
        table: str,
        row: Mapping[str, Any],
        *,
        priority: float | None = None,
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Check and copy one row, which leaves within a few milliseconds with no further call.

        It waits only while `max_pending_rows` are unconfirmed. If the server rejects the row, a
        later `add` or the next `flush` raises that error.
        """
        if timeout is not None:
            check_timeout(timeout)
        thread = self._thread
        with thread.lock:
            writer = self._writers.get(table)
            if thread.is_open and writer is not None and writer.admit_from_thread():
                writer.builder.add(row, priority, stream)
                return
        self._call(self._client.add, table, row, priority=priority, stream=stream, timeout=timeout)

    def extend(
        self,
        table: str,
        columns: Any,
        *,
        priorities: ArrayLike | None = None,
        stream: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """Check all the rows, and copy them as `add` would. A bad one stops them all."""
        if timeout is not None:
            check_timeout(timeout)
        thread = self._thread
        with thread.lock:
            writer = self._writers.get(table)
            if thread.is_open and writer is not None:
                rows = writer.builder.prepare(columns, priorities, stream)
                if writer.admit_from_thread(len(rows)):
                    writer.builder.extend(rows, 0, len(rows))
                    return
        extend = self._client.extend
        self._call(extend, table, columns, priorities=priorities, stream=stream, timeout=timeout)

    def flush(self, *, timeout: float | None = None) -> None:
        """Return once the rows written so far are in their tables, and in the journal if any."""
        self._call(self._client.flush, timeout=timeout)

    def sample(
        self,
        table: str,
        batch_size: int,
        *,
        beta: float = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> Batch:
        """Draw a batch, once the limiter allows it and the table has the rows."""
        draw = Draw.of(batch_size, replace)
        return self._draw(table, draw, check_amount("beta", beta), timeout)[0]

    def sample_windows(
        self,
        table: str,
        batch_size: int,
        *,
        length: int,
        by: str | tuple[str, ...] | None = None,
        pad: bool = False,
        beta: float = 0.4,
        replace: bool = True,
        timeout: float | None = None,
        stride: int = 1,
        burn_in: int = 0,
    ) -> Batch:
        """Draw runs of consecutive rows of one episode, as the buffer's `sample_windows` does."""
        draw = WindowDraw.of(batch_size, length, by, pad, replace, stride, burn_in)
        return self._draw(table, draw, check_amount("beta", beta), timeout)[0]

    def sample_groups(
        self,
        table: str,
        count: int,
        *,
        by: str | tuple[str, ...],
        beta: float = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> list[Batch]:
        """Draw a list of up to 1,024 batches, each with all the rows that one group holds now."""
        draw = GroupDraw.of(count, by, replace)
        return self._draw(table, draw, check_amount("beta", beta), timeout)

    def take(
        self,
        table: str,
        batch_size: int,
        *,
        timeout: float | None = None,
        max_tokens: int | None = None,
        missing: str | None = None,
    ) -> Batch:
        """Lease a queue's oldest rows. They stay in the table until `ack`, for nobody else."""
        return self._draw(table, TakeRequest.of(batch_size, max_tokens, missing), 0.0, timeout)[0]

    def reserve(self, table: str, count: int, *, timeout: float | None = None) -> None:
        """Wait until a `RolloutQueue` wants `count` more rows."""
        self._call(self._client.reserve, table, count, timeout=timeout)

    def ack(self, table: str, ids: ArrayLike, *, timeout: float | None = None) -> None:
        """Remove these rows, which are done with, from a queue."""
        self._call(self._client.ack, table, ids, timeout=timeout)

    def release(
        self,
        table: str,
        ids: ArrayLike,
        *,
        timeout: float | None = None,
        missing: str | None = None,
    ) -> None:
        """Put these taken rows back at the front of the queue."""
        self._call(self._client.release, table, ids, timeout=timeout, missing=missing)

    def update_priorities(
        self, table: str, ids: ArrayLike, priorities: ArrayLike, *, timeout: float | None = None
    ) -> None:
        """Set the priorities of these rows."""
        self._call(self._client.update_priorities, table, ids, priorities, timeout=timeout)

    def get(self, table: str, ids: ArrayLike, *, timeout: float | None = None) -> Batch:
        """Return these rows, which do not count as drawn."""
        return self._call(self._client.get, table, ids, timeout=timeout)

    def ids(self, table: str, *, timeout: float | None = None) -> NDArray[np.int64]:
        """Return the ids of the table's rows, oldest first."""
        return self._call(self._client.ids, table, timeout=timeout)

    def priorities(
        self, table: str, ids: ArrayLike, *, timeout: float | None = None
    ) -> NDArray[np.float64]:
        """Return the priorities of these rows, as a buffer does."""
        return self._call(self._client.priorities, table, ids, timeout=timeout)

    def scan(
        self, table: str, batch_size: int = 4096, *, timeout: float | None = None
    ) -> Iterator[Batch]:
        """Yield the rows as they were added, oldest first. A batch must fit one message."""
        batches = self._client.scan(table, batch_size, timeout=timeout)

        async def following() -> Batch | None:
            return await anext(batches, None)

        while (batch := self._call(following)) is not None:
            yield batch

    def update(
        self,
        table: str,
        ids: ArrayLike,
        columns: Mapping[str, Any],
        *,
        timeout: float | None = None,
    ) -> None:
        """Overwrite fields of these rows."""
        self._call(self._client.update, table, ids, columns, timeout=timeout)

    def delete(self, table: str, ids: ArrayLike, *, timeout: float | None = None) -> None:
        """Remove these rows."""
        self._call(self._client.delete, table, ids, timeout=timeout)

    def clear(self, table: str, *, timeout: float | None = None) -> None:
        """Remove every row that the table holds."""
        self._call(self._client.clear, table, timeout=timeout)

    def size(self, table: str, *, timeout: float | None = None) -> int:
        """Return how many rows the table holds."""
        return self._call(self._client.size, table, timeout=timeout)

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Return what `ReplayServer.status` does."""
        return self._call(self._client.status, timeout=timeout)

    def publish(
        self, name: str, weights: Any, *, version: int | None = None, timeout: float | None = None
    ) -> int:
        """Make a copy of `weights` the newest version under `name`, and return its number."""
        frozen = self._client._publisher.plan(weights).freeze()
        return self._call(self._client.publish, name, frozen, version=version, timeout=timeout)

    def latest(
        self,
        name: str,
        *,
        newer_than: int | None = None,
        tensors: bool = False,
        timeout: float | None = None,
        into: Any = None,
    ) -> tuple[int, Any]:
        """Return the newest version under `name` and a copy of its weights, once there is one.

        The caller's own thread fills `into`, and Ctrl-C waits for a filling that has begun.
        """
        form = bool(tensors) if into is None else None
        version, weights = self._call(self._client._latest, name, newer_than, form, timeout)
        return version, weights if into is None else Filling(weights, into).run()

    def poll_latest(
        self, name: str, *, tensors: bool = False, into: Any = None
    ) -> tuple[int, Any] | None:
        """Return what `latest` would, if a version has come since the last poll, or else None."""
        key, subscriber = (name, bool(tensors) if into is None else None), self._subscriber
        if not (self._thread.is_open and key in subscriber.followed):
            key = (check_name("the weights", name), key[1])
            self._call(self._client._follow, key)
        if (news := subscriber.take(key)) is None or into is None:
            return news
        with subscriber.unread_on_failure(key, news):
            return news[0], Filling(news[1], into).run()

    def _draw(self, table: str, draw: Draw, beta: float, timeout: float | None) -> list[Batch]:
        receipt = Receipt()
        try:
            batches = self._call(self._client._draw, table, draw, beta, timeout, receipt)
            receipt.arrived = True
            return batches
        except BaseException:
            receipt.arrived = False
            raise
