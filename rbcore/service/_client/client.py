"""Writes to, samples from and exchanges weights with a replay server."""

import functools
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from ssl import SSLContext
from types import TracebackType
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aionet._internal import (
    CONNECT_TIMEOUT,
    PEER_TIMEOUT,
    QUEUE_BYTES,
    ChannelSettings,
    check_amount,
    check_count,
    check_name,
    check_timeout,
)
from rbcore import Batch
from rbcore._rows.casting import flat_columns, flat_priorities
from rbcore._rows.checker import Checker
from rbcore._rows.portable import from_portable, to_portable
from rbcore.service._client.connection import Wait
from rbcore.service._client.receipts import Receipt
from rbcore.service._client.remote_table import Checked
from rbcore.service._client.session import ClientSession
from rbcore.service._client.subscriber import Key, fill
from rbcore.service._client.writer import Writer
from rbcore.service._help import explained_by
from rbcore.service._rollouts.queue import RolloutQueue
from rbcore.service._table.draws import (
    Draw,
    GroupDraw,
    TakeRequest,
    WindowDraw,
    check_missing,
    scanned,
)
from rbcore.service._weights.limits import DEFAULT_MESSAGE_BYTES, Limits

_NO_IDS = np.empty(0, np.int64)

_EVERY_CALL = """
Args:
    table: the table's name. An unknown one raises `KeyError`.
    timeout: the seconds after which it raises `TimeoutError`; None for no limit.

Raises:
    aionet.PeerLost: there has been no server within reach for `peer_timeout`.
    ServerFinished: the server's owner has called `finish`.
"""


@explained_by(RolloutQueue, _EVERY_CALL)  # which has every call of a `Table`
class ReplayClient:
    """A connection to a `ReplayServer`, for an `async with` block. Tasks may share it.

    It has a table's calls, with the table's name first and `size` for `len`. Its calls on one
    table take effect in the order made, or not at all. Later calls pass only the rows and draws
    that a limiter holds back. After a `timeout`, the server gets up to half a second to say why,
    so `timeout=0` asks for what can be done without waiting for anyone else.

    Entering raises `TimeoutError` if no server answers within `connect_timeout`, and
    `aionet.Refused` if the server will not have this client.

    Leaving the block normally flushes, and raises what `flush` does. If the server takes no row for
    `peer_timeout` seconds, it raises `TimeoutError` and drops the rest. Leaving with an exception,
    or by cancelling, drops the unconfirmed rows, and the server reports the client as lost.

    If the server closes or dies, and another listens at its address within `peer_timeout`, the
    client carries on there, and so do its open calls. With a journal, nothing is lost or repeated.
    Without one, a `RuntimeWarning` counts the rows that are lost. Those that were sent and not
    confirmed are never sent again, and the next `flush` reports them. While a server's journal has
    failed, changes raise `aionet.Error`.

    Args:
        address: the server's `address`, or a list of those of up to 256 shards, which then act as
            one server. docs/howto/shards.md says how.
        name: what the server's log and status call this client. No two live clients may share one,
            but a new one takes it over from one that has been disconnected for two seconds.
        max_pending_rows: how many rows may be unconfirmed for each table before writing waits.
        prefetch: how many batches to draw ahead, once `sample` repeats a batch size. They count
            as drawn unless they are dropped, and do not reflect later changes by others. Only
            `Uniform` and `Prioritized` tables without `max_uses` are prefetched, and not by a
            client that writes to them.
        queue_bytes: the bound on its queues of incoming and of outgoing messages.
        max_message_bytes: the largest chunk of rows or batch.
        connect_timeout: for how many seconds it retries the first connection.
        peer_timeout: how many seconds the server may stay away. Make it longer than a restart.
        token: the server's secret.
        ssl: a client's TLS context.
        shared_memory: whether large arrays may pass through shared memory, on one host without TLS.
        max_weight_bytes: the largest set of weights that it publishes or receives. By default it
            is `max_message_bytes` if that is given, and otherwise 32 GiB.

    Raises:
        TypeError, ValueError: an argument is wrong.

    Example::

        import rbcore
        from rbcore.service import ReplayClient, ReplayServer, Table

        tables = {"replay": Table(rbcore.ReplayBuffer(1000))}
        async with ReplayServer("tcp://127.0.0.1:0", tables) as server:
            async with ReplayClient(server.address) as client:
                await client.add("replay", {"reward": 1.0})
                batch = await client.sample("replay", 32, timeout=5)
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
        settings = ChannelSettings(
            queue_bytes=queue_bytes,
            max_message_bytes=max_message_bytes,
            connect_timeout=connect_timeout,
            peer_timeout=peer_timeout,
            token=token,
            ssl=ssl,
            shared_memory=shared_memory,
        )
        max_pending_rows = check_count("max_pending_rows", max_pending_rows)
        prefetch = check_count("prefetch", prefetch, least=0)
        limits = Limits.of(max_weight_bytes, max_message_bytes)
        self._session = ClientSession(
            cast(str, address), settings, name, max_pending_rows, prefetch, limits
        )
        self._max_message_bytes = settings.max_message_bytes
        self._entered = False
        self._subscriber = self._session.subscriber
        self._publisher: Any = self._session.publisher
        # Kept at hand for `add`.
        self._writers, self._pacer = self._session.writers, self._session.pacer

    def __new__(cls, address: object = "", *args: Any, **options: Any) -> Self:
        if cls is ReplayClient and isinstance(address, list | tuple):
            from rbcore.service._client.shards.client import ShardedClient

            return cast(Self, object.__new__(ShardedClient))
        return object.__new__(cls)

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a ReplayClient connects once. Make a new one.")
        self._entered = True
        await self._session.open()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                await self._session.drain()
        except BaseException as failure:
            error = failure
            raise
        finally:
            await self._session.close(error)

    async def add(
        self,
        table: str,
        row: Mapping[str, Any],
        *,
        priority: float | None = None,
        stream: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Check and copy one row, which reaches the table within a few milliseconds.

        It waits only while `max_pending_rows` are unconfirmed, but lets other tasks run at least
        once a millisecond. A `stream` is this client's own, and ends when the client does.

        If it raises or is cancelled, the row was not taken. If the server rejects the row, a later
        `add` or the next `flush` raises that error.
        """
        if timeout is not None:
            check_timeout(timeout)
        writer = self._writers.get(table)
        if writer is None or writer.stalled or (self._pacer.due() and writer.must_yield()):
            writer = await self._prepare_to_add(table, (row, priority, stream, True), timeout)
        if writer.builder.add(row, priority, stream) >= writer.mark:
            writer.advance()

    async def extend(
        self,
        table: str,
        columns: Any,
        *,
        priorities: ArrayLike | None = None,
        stream: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """Check all the rows, and copy them as `add` would. A bad one stops them all.

        If it is cancelled or times out, no row was taken, unless there were more than
        `max_pending_rows` or than fit the server's `queue_bytes`. Those are taken in pieces,
        and a time-out says how many were.
        """
        if timeout is not None:
            check_timeout(timeout)
        writer = self._writers.get(table)
        if writer is None:
            wait = Wait(f"writing to table {table!r}", table, timeout)
            first = (columns, priorities, stream, False)
            writer = await self._session.open_writer(table, first, wait)
        if writer is not None:
            await writer.extend(writer.builder.prepare(columns, priorities, stream), timeout)

    async def flush(self, *, timeout: float | None = None) -> None:
        """Return once the rows written so far are in their tables, and in the journal if any.

        It raises the error of any row that the server rejected. Cancelling it loses nothing.

        Raises:
            ServerRestarted: the server was restarted, and had not confirmed some rows. It is
                raised once for those rows, after all the others are in; the client carries on.
        """
        await self._session.flush(timeout)

    async def sample(
        self,
        table: str,
        batch_size: int,
        *,
        beta: float = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> Batch:
        """Draw a batch, once the limiter allows it and the table has the rows.

        If it is cancelled or times out after the batch was drawn, the next call gets those rows.
        A queue's rows need no `ack`, and are used up only once they have arrived here. Until then
        they take room in the queue, but are not in its `size`.

        Raises:
            ValueError: the batch has over 2**20 rows, or is larger than `max_message_bytes`.
        """
        draw = Draw.of(batch_size, replace)
        return (await self._draw(table, draw, check_amount("beta", beta), timeout))[0]

    async def sample_windows(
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
        """Draw runs of consecutive rows of one episode, as the buffer's `sample_windows` does.

        The limiter has to allow `batch_size * length` rows. If it is cancelled or times out after
        the draw, the next call with the same arguments gets the result.
        """
        draw = WindowDraw.of(batch_size, length, by, pad, replace, stride, burn_in)
        return (await self._draw(table, draw, check_amount("beta", beta), timeout))[0]

    async def sample_groups(
        self,
        table: str,
        count: int,
        *,
        by: str | tuple[str, ...],
        beta: float = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> list[Batch]:
        """Draw a list of up to 1,024 batches, each with all the rows that one group holds now.

        The limiter need only allow one row for each. All the rows count as drawn, so a call may
        pass a tolerance, and later draws wait the longer. If it is cancelled or times out after
        the draw, the next call with the same arguments gets the result.
        """
        draw = GroupDraw.of(count, by, replace)
        return await self._draw(table, draw, check_amount("beta", beta), timeout)

    async def take(
        self,
        table: str,
        batch_size: int,
        *,
        timeout: float | None = None,
        max_tokens: int | None = None,
        missing: str | None = None,
    ) -> Batch:
        """Lease a queue's oldest rows. They stay in the table until `ack`, for nobody else.

        Raises:
            ValueError: the server is too old to lease rows.
        """
        take = TakeRequest.of(batch_size, max_tokens, missing)
        return (await self._draw(table, take, 0.0, timeout))[0]

    async def reserve(self, table: str, count: int, *, timeout: float | None = None) -> None:
        """Wait until a `RolloutQueue` wants so many more rows, which will be fresh at their turn.

        Raises:
            ValueError: the table is no `RolloutQueue`.
        """
        count, remote = check_count("count", count), self._session.table(table)
        wait = Wait(f"reserving {count} rows of table {table!r}", remote.name, timeout)
        await self._session.begin()
        await (await remote.open_fetcher(wait)).reserve(count, wait)

    async def ack(self, table: str, ids: ArrayLike, *, timeout: float | None = None) -> None:
        """Remove rows that are done with from a queue, whoever holds them, even if nobody does."""
        await self._call("ack", table, timeout, lambda checker: ((checker.ids(ids),), _NO_IDS))

    async def release(
        self,
        table: str,
        ids: ArrayLike,
        *,
        timeout: float | None = None,
        missing: str | None = None,
    ) -> None:
        """Put rows that this client has taken back at the front of the queue, in order."""
        more = () if missing is None else (check_missing(missing),)
        await self._call("release", table, timeout, lambda c: ((c.ids(ids), *more), _NO_IDS))

    async def update_priorities(
        self, table: str, ids: ArrayLike, priorities: ArrayLike, *, timeout: float | None = None
    ) -> None:
        """Set the priorities of these rows."""

        def check(checker: Checker) -> Checked:
            flat, given = flat_priorities(ids, priorities)
            rows = checker.ids(flat)
            values = checker.priorities(given, len(rows))
            return (rows, values), rows[values == 0]  # those would never be drawn now

        await self._call("update_priorities", table, timeout, check)

    async def get(self, table: str, ids: ArrayLike, *, timeout: float | None = None) -> Batch:
        """Return these rows, which do not count as drawn."""

        def check(checker: Checker) -> Checked:
            return (checker.ids(ids), self._max_message_bytes), _NO_IDS

        columns, rows, weights = await self._call("get", table, timeout, check)
        return Batch(from_portable(columns), rows, weights)

    async def ids(self, table: str, *, timeout: float | None = None) -> NDArray[np.int64]:
        """Return the ids of the table's rows, oldest first."""
        return np.asarray(await self._call("ids", table, timeout, lambda _: ((), _NO_IDS)))

    async def priorities(
        self, table: str, ids: ArrayLike, *, timeout: float | None = None
    ) -> NDArray[np.float64]:
        """Return these rows' priorities, which are 1 under a sampler that ignores them."""

        def check(checker: Checker) -> Checked:
            return (checker.ids(ids),), _NO_IDS

        return np.asarray(await self._call("priorities", table, timeout, check))

    async def scan(
        self, table: str, batch_size: int = 4096, *, timeout: float | None = None
    ) -> AsyncIterator[Batch]:
        """Yield the rows as they were added, oldest first. A batch must fit one message."""
        read = functools.partial(self._as_added, table, timeout=timeout)
        batch_size = check_count("batch_size", batch_size)
        async for batch in scanned(await self.ids(table, timeout=timeout), batch_size, read):
            yield batch

    async def update(
        self,
        table: str,
        ids: ArrayLike,
        columns: Mapping[str, Any],
        *,
        timeout: float | None = None,
    ) -> None:
        """Overwrite fields of these rows."""

        def check(checker: Checker) -> Checked:
            flat, given = flat_columns(ids, columns)
            rows = checker.ids(flat)
            return (rows, to_portable(checker.columns(given, len(rows)))), rows

        await self._call("update", table, timeout, check)

    async def delete(self, table: str, ids: ArrayLike, *, timeout: float | None = None) -> None:
        """Remove these rows."""

        def check(checker: Checker) -> Checked:
            rows = checker.ids(ids)
            return (rows,), rows

        await self._call("delete", table, timeout, check)

    async def clear(self, table: str, *, timeout: float | None = None) -> None:
        """Remove every row. The limiter keeps its counts."""
        await self._call("clear", table, timeout)

    async def size(self, table: str, *, timeout: float | None = None) -> int:
        """Return how many rows the table holds.

        Cancelling it changes nothing.
        """
        return int(await self._call("size", table, timeout))

    async def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Return what `ReplayServer.status` does.

        Cancelling it changes nothing.
        """
        wait = Wait("asking for the status", None, timeout)
        connection = await self._session.begin()
        return dict(await connection.call(wait, "status"))

    async def publish(
        self, name: str, weights: Any, *, version: int | None = None, timeout: float | None = None
    ) -> int:
        """Make a copy of `weights` the server's newest version under `name`, and return its number.

        Weights of over 64 MiB are copied off the loop, so leave them unchanged until it returns.
        The client keeps its copy, and publishes that again by itself after a restart, unless the
        server knows of a later one.

        If it is cancelled or times out, they are published whole or not at all.

        Args:
            name: what subscribers ask for.
            weights: anything that `aionet` can send, such as a `state_dict()`, on any device.
            version: their number, which must be above the last. By default it is the next.

        Raises:
            TypeError: the weights hold something that cannot be sent.
            ValueError: they are larger than either side's `max_weight_bytes`, `version` does not
                rise, or the server lacks `accept_weights=True` or is too old to take weights.
        """
        name, publisher = check_name("the weights", name), self._session.publisher
        connection = await self._session.begin()
        return await publisher.publish(connection, name, weights, version, timeout)

    async def latest(
        self,
        name: str,
        *,
        newer_than: int | None = None,
        tensors: bool = False,
        timeout: float | None = None,
        into: Any = None,
    ) -> tuple[int, Any]:
        """Return the newest version published under `name`, and a copy of its weights.

        Every leaf is the caller's own, tied ones too. Whatever a restarted server publishes counts
        as newer than the lost one's versions.

        Cancelling it changes nothing, except that a filling of `into` that has begun is finished.

        Args:
            name: what they were published under. It waits for the first version.
            newer_than: wait for a version above this one.
            tensors: give arrays and tensors all as tensors. Otherwise all are NumPy arrays, with
                bfloat16 as float32.
            into: tensors or arrays to fill and return in place of a copy, such as a model's
                `state_dict()`, on any device. Over 64 MiB are filled off the loop, so do not use
                them meanwhile. If the weights hold plain values too, `into` needs their keys,
                and the result is a new tree with those values beside your tensors.

        Raises:
            ValueError: `into` has another key, shape or dtype, and is unchanged; or the weights
                are larger than `max_weight_bytes`.
        """
        form = bool(tensors) if into is None else None
        version, weights = await self._latest(name, newer_than, form, timeout)
        return version, weights if into is None else await fill(weights, into)

    async def poll_latest(
        self, name: str, *, tensors: bool = False, into: Any = None
    ) -> tuple[int, Any] | None:
        """Return what `latest` would, if a version has arrived since the last poll, or else None.

        It never waits for the server, and is cheap enough for every step. From the first call on,
        the client fetches each new version in the background, and keeps only the newest. It logs
        a warning if there is none within ten seconds.

        Cancelling it loses nothing.

        Args:
            name: what the weights are published under.
            tensors: give arrays and tensors all as tensors, and not as NumPy arrays.
            into: tensors or arrays to fill, as for `latest`. They change only during a poll that
                has a version to give.

        Raises:
            ValueError: `into` has another key, shape or dtype, and is unchanged.
        """
        key = (check_name("the weights", name), bool(tensors) if into is None else None)
        await self._follow(key)
        subscriber = self._subscriber
        if (news := subscriber.take(key)) is None or into is None:
            return news
        with subscriber.unread_on_failure(key, news):
            return news[0], await fill(news[1], into)

    async def _latest(
        self, name: str, newer_than: int | None, tensors: bool | None, timeout: float | None
    ) -> tuple[int, Any]:
        key = (check_name("the weights", name), tensors)
        after = 0 if newer_than is None else check_count("newer_than", newer_than, least=0)
        return await self._fetch_weights(key, after, timeout)

    async def _fetch_weights(self, key: Key, after: int, timeout: float | None) -> tuple[int, Any]:
        return await self._subscriber.fetch(await self._session.begin(), key, after, timeout)

    async def _as_added(self, table: str, ids: NDArray[np.int64], timeout: float | None) -> Any:
        args = (ids, self._max_message_bytes)
        return await self._call("as_added", table, timeout, lambda _: (args, _NO_IDS))

    async def _release_all(self, table: str) -> None:
        await self._call("release_all", table, None)

    def _standing(self) -> tuple[object, bool]:
        """Return what `_check_tenure` takes, and whether the server has a journal."""
        return self._session.tenure, self._session.has_journal

    def _check_tenure(self, tenure: object) -> None:
        self._session.check_tenure(tenure)

    async def _follow(self, key: Key) -> None:
        session = self._session
        await session.connection.pace()
        session.subscriber.follow(session.connection, key, session.tasks)

    async def _draw(
        self,
        name: str,
        draw: Draw,
        beta: float,
        timeout: float | None,
        receipt: Receipt | None = None,
    ) -> list[Batch]:
        table = self._session.table(name)
        verb = "taking" if isinstance(draw, TakeRequest) else "sampling"
        wait = Wait(f"{verb} {draw} from table {name!r}", table.name, timeout)
        await self._session.begin()
        return await table.draw(draw, beta, wait, receipt)

    async def _describe(self, name: str) -> dict[str, Any]:
        table = self._session.table(name)
        await self._session.begin()
        return await table.describe(Wait(f"opening table {name!r}", table.name, None))

    async def _call(
        self,
        operation: str,
        name: str,
        timeout: float | None,
        check: Callable[[Checker], Checked] | None = None,
    ) -> Any:
        table = self._session.table(name)
        wait = Wait(f"{operation} on table {name!r}", table.name, timeout)
        await self._session.begin()
        return await table.call(operation, wait, check)

    async def _prepare_to_add(
        self, table: str, first: tuple[Any, Any, Any, bool], timeout: float | None
    ) -> Writer:
        wait = Wait(f"adding a row to table {table!r}", table, timeout)
        writer = self._writers.get(table) or await self._session.open_writer(table, first, wait)
        assert writer is not None
        await writer.wait_for_room(1, wait)
        writer.mark = 0  # time has passed, so this row may complete a chunk that is due
        return writer


# help() would otherwise show the arguments of `__new__`.
functools.update_wrapper(ReplayClient.__new__, ReplayClient.__init__, assigned=())
