"""What `ReplayClient` makes of a list of addresses."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

import aionet
from aionet._internal import Line, Pacer, check_count, check_name, get_logger, together
from rbcore import Batch
from rbcore._rows.casting import flat_columns, flat_priorities
from rbcore._rows.checker import Checker
from rbcore._rows.portable import picked
from rbcore.service._client.client import ReplayClient
from rbcore.service._client.connection import Wait
from rbcore.service._client.receipts import Receipt
from rbcore.service._client.shards.drawing import Drawer, join_columns
from rbcore.service._client.shards.fleet import Fleet, seconds_left
from rbcore.service._client.shards.shard import Shard
from rbcore.service._client.shards.totals import summed
from rbcore.service._client.shards.weights import ShardPublisher, ShardSubscriber
from rbcore.service._client.subscriber import Key
from rbcore.service._client.writer import Writer
from rbcore.service._protocol import ServerFinished, ServerRestarted
from rbcore.service._table.changes import Ids
from rbcore.service._table.draws import Draw, scanned
from rbcore.service._table.ids import SHARD_SHIFT

_log = get_logger(__name__)
_T = TypeVar("_T")

Places = NDArray[np.intp]


class ShardedClient(ReplayClient):
    """Each call means what `ReplayClient`'s does. docs/howto/shards.md has the differences."""

    def __init__(self, address: Sequence[str], **options: Any) -> None:
        self._fleet = fleet = Fleet(list(address), options)
        self._prefetch = fleet.shards[0].client._session.prefetch
        self._rng = np.random.default_rng()
        self._drawers: dict[str, Drawer] = {}
        self._checkers: dict[str, Checker] = {}
        self._home: Shard | None = None  # of this client's rows
        self._placing = Line()
        self._entered = False
        self._writers, self._pacer = {}, Pacer()
        self._subscriber = ShardSubscriber(fleet, fleet.shards[0].client._session.weight_limits)
        self._publisher = publisher = ShardPublisher(fleet)
        fleet.on_return = publisher.catch_up

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a ReplayClient connects once. Make a new one.")
        self._entered = True
        await self._fleet.open()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            for drawer in self._drawers.values():
                drawer.stop_prefetching()
            if error is None:
                await self._flush(lambda client: client._session.drain())
                others = [s for s in self._fleet.shards if s.is_present and s is not self._home]
                await self._fleet.ask(others, lambda shard: shard.client._session.drain())
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._subscriber.close()
            await self._fleet.close(error)

    # Writing

    async def _prepare_to_add(
        self, table: str, first: tuple[Any, Any, Any, bool], timeout: float | None
    ) -> Writer:
        wait = self._begin("adding a row to", table, timeout)
        while True:
            client = await self._home_client(wait)
            with contextlib.suppress(aionet.PeerLost):  # The row has not been taken.
                writer = await client._prepare_to_add(table, first, seconds_left(wait))
                return self._adopt(table, writer)

    async def extend(
        self,
        table: str,
        columns: Any,
        *,
        priorities: ArrayLike | None = None,
        stream: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> None:
        writer, taken, wait = self._writers.get(table), [0], None
        if writer is None or writer.stalled or timeout is not None:
            writer, wait = None, self._begin("writing to", table, timeout)
        while True:
            with contextlib.suppress(aionet.PeerLost):  # The rest goes to the next home.
                if writer is None:
                    wait = wait or self._begin("writing to", table, timeout)
                    session = (await self._home_client(wait))._session
                    first = (columns, priorities, stream, False)
                    writer = session.writers.get(table) or await session.open_writer(
                        table, first, wait
                    )
                    if writer is None:
                        return
                    self._adopt(table, writer)
                rows = writer.builder.prepare(columns, priorities, stream)
                await writer.extend(rows, seconds_left(wait) if wait else None, taken)
                return
            writer = None

    async def flush(self, *, timeout: float | None = None) -> None:
        if not self._fleet.is_open:
            self._fleet.check()
        await self._flush(lambda client: client.flush(timeout=timeout))

    async def _flush(self, flush: Callable[[ReplayClient], Awaitable[None]]) -> None:
        fleet = self._fleet
        if (home := self._home) is not None:
            client = home.client
            if home.is_open:
                with contextlib.suppress(aionet.PeerLost, ServerFinished):
                    await flush(client)
            while home.client is client and not (home.is_open or home.failure):
                await fleet.changed.wait()  # for its rows to be counted
        if fleet.in_doubt:
            fleet.check()
            rows, fleet.in_doubt = fleet.in_doubt, 0
            if home is not None and isinstance(home.failure, ServerFinished):
                raise ServerFinished(str(home.failure), rows)
            raise ServerRestarted(
                f"a shard was away for peer_timeout before it confirmed {rows} rows, which were "
                "not sent again. This client goes on with another.",
                rows,
            )

    async def _home_client(self, wait: Wait) -> ReplayClient:
        """One shard deals the writers out, so those that start together are spread evenly."""

        def ticket(shard: Shard) -> Awaitable[int]:
            return shard.client._call("ticket", wait.table or "", None)

        async with self._placing:
            while (home := self._home) is None or not home.is_open:
                if home is not None and home.failure is None:  # It is still closing.
                    await self._fleet.pause(wait, "its shard has gone")
                elif home is not None and isinstance(home.failure, ServerFinished):
                    rows, self._fleet.in_doubt = self._fleet.in_doubt, 0
                    raise ServerFinished(str(home.failure), rows)
                else:
                    number = await self._fleet.ask_one(wait, ticket)
                    present = await self._fleet.present(wait)
                    self._home = present[number % len(present)]
                    self._writers.clear()
                    if home is not None:
                        _log.warning("rows go to another shard", address=self._home.address)
        self._pacer = home.client._pacer
        return home.client

    def _adopt(self, table: str, writer: Writer) -> Writer:
        self._writers[table] = writer
        self._drawer(table).stop_prefetching()  # It expects to draw what it has just flushed.
        return writer

    # Drawing

    async def _draw(
        self,
        name: str,
        draw: Draw,
        beta: float,
        timeout: float | None,
        receipt: Receipt | None = None,
    ) -> list[Batch]:
        if len(shards := self._fleet.shards) == 1 and shards[0].is_open:
            if name in self._fleet.unsharded:
                self._fleet.check(name)
            return await shards[0].client._draw(name, draw, beta, timeout, receipt)
        wait = self._begin(f"drawing {draw} from", name, timeout)
        await asyncio.sleep(0)  # Prefetched batches alone would never let others run.
        return await self._drawer(name).draw(draw, beta, wait, receipt)

    def _drawer(self, table: str) -> Drawer:
        if table not in self._drawers:
            self._drawers[table] = Drawer(self._fleet, table, self._prefetch, self._rng)
        return self._drawers[table]

    async def reserve(self, table: str, count: int, *, timeout: float | None = None) -> None:
        wait = self._begin("reserving rows of", table, timeout)
        await self._fleet.ask_one(wait, lambda shard: shard.client.reserve(table, count))

    # Calls on rows

    async def ack(self, table: str, ids: ArrayLike, *, timeout: float | None = None) -> None:
        wait = self._begin("ack on", table, timeout)
        rows = (await self._checker(wait)).ids(ids)
        await self._route(wait, rows, lambda c, at, t: c.ack(table, rows[at], timeout=t))

    async def release(
        self,
        table: str,
        ids: ArrayLike,
        *,
        timeout: float | None = None,
        missing: str | None = None,
    ) -> None:
        wait = self._begin("release on", table, timeout)
        rows = (await self._checker(wait)).ids(ids)
        await self._route(
            wait, rows, lambda c, at, t: c.release(table, rows[at], timeout=t, missing=missing)
        )

    async def delete(self, table: str, ids: ArrayLike, *, timeout: float | None = None) -> None:
        wait = self._begin("delete on", table, timeout)
        self._drawer(table).discard(rows := (await self._checker(wait)).ids(ids))
        await self._route(wait, rows, lambda c, at, t: c.delete(table, rows[at], timeout=t))

    async def update(
        self,
        table: str,
        ids: ArrayLike,
        columns: Mapping[str, Any],
        *,
        timeout: float | None = None,
    ) -> None:
        wait = self._begin("update on", table, timeout)
        checker, (flat, given) = await self._checker(wait), flat_columns(ids, columns)
        values = checker.columns(given, len(rows := checker.ids(flat)))
        self._drawer(table).discard(rows)
        await self._route(
            wait, rows, lambda c, at, t: c.update(table, rows[at], picked(values, at), timeout=t)
        )

    async def update_priorities(
        self, table: str, ids: ArrayLike, priorities: ArrayLike, *, timeout: float | None = None
    ) -> None:
        wait = self._begin("update_priorities on", table, timeout)
        if len(shards := self._fleet.shards) == 1 and shards[0].is_present:
            await shards[0].client.update_priorities(table, ids, priorities, timeout=timeout)
            return
        checker, (flat, given) = await self._checker(wait), flat_priorities(ids, priorities)
        values = checker.priorities(given, len(rows := checker.ids(flat)))
        self._drawer(table).discard(rows[values == 0])
        places = await self._places(wait, rows)

        def send(shard: Shard) -> Awaitable[None]:
            at, left = places[shard], seconds_left(wait)
            return shard.client.update_priorities(table, rows[at], values[at], timeout=left)

        await self._fleet.ask([shard for shard in places if shard.is_present], send)

    async def get(self, table: str, ids: ArrayLike, *, timeout: float | None = None) -> Batch:
        wait = self._begin("get on", table, timeout)
        rows = (await self._checker(wait)).ids(ids)
        parts, order = await self._route(
            wait, rows, lambda c, at, t: c.get(table, rows[at], timeout=t)
        )
        columns = picked(join_columns([dict(part) for part in parts]), order)
        return Batch(columns, rows, np.ones(len(rows), np.float32))

    async def priorities(
        self, table: str, ids: ArrayLike, *, timeout: float | None = None
    ) -> NDArray[np.float64]:
        wait = self._begin("priorities on", table, timeout)
        rows = (await self._checker(wait)).ids(ids)
        parts, order = await self._route(
            wait, rows, lambda c, at, t: c.priorities(table, rows[at], timeout=t)
        )
        return np.concatenate(parts)[order]

    async def _route(
        self,
        wait: Wait,
        rows: Ids,
        call: Callable[[ReplayClient, Places, float | None], Awaitable[_T]],
    ) -> tuple[list[_T], Places]:
        """Give each shard its rows. Return the answers, and where each row is among them."""

        def on(shard: Shard, at: Places) -> Awaitable[_T]:
            return self._fleet.insist(
                shard, wait, lambda client: call(client, at, seconds_left(wait))
            )

        places = await self._places(wait, rows)
        answers = await together([on(shard, at) for shard, at in places.items()])
        return answers, np.argsort(np.concatenate(list(places.values())))

    async def _places(self, wait: Wait, rows: Ids) -> dict[Shard, Places]:
        """Ids that are no shard's go to any, which knows that they are not its own."""
        shards, numbers = self._fleet.shards, rows >> SHARD_SHIFT
        is_foreign = (numbers < 0) | (numbers >= len(shards))
        if is_foreign.any() or not len(rows):
            stand_in = (await self._fleet.present(wait))[0]
            if not len(rows):
                return {stand_in: np.arange(0)}
            numbers[is_foreign] = stand_in.index
        return {shards[n]: np.flatnonzero(numbers == n) for n in np.unique(numbers).tolist()}

    # Calls on whole tables

    async def ids(self, table: str, *, timeout: float | None = None) -> NDArray[np.int64]:
        return np.concatenate(await self._on_all("ids", table, timeout))

    async def clear(self, table: str, *, timeout: float | None = None) -> None:
        self._drawer(table).discard(None)
        await self._on_all("clear", table, timeout)

    async def _release_all(self, table: str) -> None:
        """A shard that is away gives the rows back when it loses this client."""
        wait = self._begin("release on", table, None)
        await self._fleet.ask_some(wait, lambda shard: shard.client._release_all(table))

    async def _on_all(self, operation: str, table: str, timeout: float | None) -> list[Any]:
        wait = self._begin(f"{operation} on", table, timeout)

        def call(client: ReplayClient) -> Any:
            return getattr(client, operation)(table, timeout=seconds_left(wait))

        return await together([self._fleet.insist(s, wait, call) for s in self._fleet.shards])

    async def scan(
        self, table: str, batch_size: int = 4096, *, timeout: float | None = None
    ) -> AsyncIterator[Batch]:
        batch_size = check_count("batch_size", batch_size)
        for shard in self._fleet.shards:

            def call(name: str, *args: Any, shard: Shard = shard) -> Awaitable[Any]:
                wait = self._begin("scanning", table, timeout)
                return self._fleet.insist(
                    shard,
                    wait,
                    lambda c: getattr(c, name)(table, *args, timeout=seconds_left(wait)),
                )

            ids = await call("ids")
            async for batch in scanned(ids, batch_size, functools.partial(call, "_as_added")):
                yield batch

    async def size(self, table: str, *, timeout: float | None = None) -> int:
        wait = self._begin("size on", table, timeout)
        return sum((await self._fleet.ask_some(wait, lambda s: s.client.size(table))).values())

    async def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        self._fleet.check()
        wait = Wait("asking for the status", None, timeout)
        answers = await self._fleet.ask_some(wait, lambda shard: shard.client.status())
        return summed([answers.get(shard) for shard in self._fleet.shards])

    # Weights

    async def publish(
        self, name: str, weights: Any, *, version: int | None = None, timeout: float | None = None
    ) -> int:
        self._fleet.check()
        assert isinstance(self._publisher, ShardPublisher)
        return await self._publisher.publish(
            check_name("the weights", name), weights, version, timeout
        )

    async def _fetch_weights(self, key: Key, after: int, timeout: float | None) -> tuple[int, Any]:
        self._fleet.check()
        return await self._subscriber.fetch(None, key, after, timeout)

    async def _follow(self, key: Key) -> None:
        if key not in self._subscriber.followed or not self._fleet.is_open:
            self._fleet.check()
            self._subscriber.follow(None, key, self._fleet.tasks)
        if self._pacer.due():
            await asyncio.sleep(0)
            self._pacer.reset()

    # For the other parts of the package

    async def _describe(self, name: str) -> dict[str, Any]:
        wait = self._begin("opening", name, None)
        infos = list(
            (await self._fleet.ask_some(wait, lambda s: s.client._describe(name))).values()
        )
        info = next((each for each in infos if each["layout"]["schema"] is not None), infos[0])
        if info["queue"] is None:
            return info
        return info | {"queue": info["queue"] | {"size": sum(i["queue"]["size"] for i in infos)}}

    def _standing(self) -> tuple[object, bool]:
        return None, False

    def _check_tenure(self, tenure: object) -> None:
        """Only `ack="checkpoint"` relies on leases to last."""

    def _begin(self, operation: str, table: str, timeout: float | None) -> Wait:
        self._fleet.check(table := check_name("a table", table))
        return Wait(f"{operation} table {table!r}", table, timeout)

    async def _checker(self, wait: Wait) -> Checker:
        """So that a bad call is refused before any shard has had its part."""
        assert wait.table is not None
        if (checker := self._checkers.get(wait.table)) is None or not checker.has_schema:
            await self._fleet.present(wait)
            checker = Checker((await self._describe(wait.table))["layout"])
            self._checkers[wait.table] = checker
        return checker
