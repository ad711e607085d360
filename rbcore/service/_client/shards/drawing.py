"""Draws from several shards as from one table: asks each for its total, and splits the batch."""

import asyncio
import functools
import math
import time
from collections import deque
from typing import Any, NamedTuple

import msgspec
import numpy as np

from aionet._internal import Call
from rbcore import Batch, SchemaError
from rbcore._rows.portable import from_portable, joined, outline, picked
from rbcore.service._client.connection import Connection, Wait
from rbcore.service._client.receipts import Receipt
from rbcore.service._client.shards.fleet import PROMPT_SECONDS, TICK, Fleet, seconds_left
from rbcore.service._client.shards.shard import Shard
from rbcore.service._table.changes import Ids
from rbcore.service._table.draws import Draw, Drawn, GroupDraw, TakeRequest

# A wait that races the others learns nothing from a shard's silence.
_ANY_SILENCE = math.inf
# Asking for offers costs as much as drawing, so batches that are drawn ahead share them this long.
_OFFER_SECONDS = 0.05


class Part(NamedTuple):
    shard: Shard
    size: int
    drawn: list[Drawn]


class Ahead(NamedTuple):
    """A batch drawn ahead, which may end up short. It has `calls` unless `end` is a task."""

    end: asyncio.Future[None]
    parts: list[Part]
    calls: dict[Shard, Call]


class Drawer:
    """One table's draws. Rows that a draw uses up or takes go back unless its receipt arrives."""

    def __init__(self, fleet: Fleet, table: str, prefetch: int, rng: np.random.Generator) -> None:
        self._fleet, self._table, self._rng = fleet, table, rng
        facts = fleet.tables.get(table, {})
        self._consumes = facts.get("max_uses") is not None
        self._is_random = facts.get("at_random", False)
        self._prefetch = prefetch if self._is_random and not self._consumes else 0
        self._last: Draw | None = None
        self._ahead: deque[Ahead] = deque()  # of `_last`
        self._offers: dict[Shard, tuple[int, float]] = {}  # for `_last`, if each was for all of it
        self._offers_end = 0.0

    async def draw(
        self, draw: Draw, beta: float, wait: Wait, receipt: Receipt | None
    ) -> list[Batch]:
        own = Receipt() if receipt is None else None
        parts: list[Part] = []
        if not (repeats := draw == self._last):
            self.discard(None)
        try:
            if self._ahead:
                parts = (ahead := self._ahead.popleft()).parts
                await _arrival(ahead)
            while offers := await self._gather(draw, parts, wait, receipt or own):
                await self._until_more(draw, draw.count - _count(parts), offers, wait)
            batches = draw.batches(self._merged(draw, parts), beta)
        except BaseException:
            self._refund(parts)
            if own is not None:
                own.arrived = False
            raise
        if own is not None:
            own.arrived = True
        while repeats and draw == self._last and len(self._ahead) < self._prefetch:
            self._ahead.append(self._start_ahead(draw))
        if draw != self._last:  # Another task's may have come between.
            self.discard(None)
        self._last = draw
        return batches

    def discard(self, ids: Ids | None) -> None:
        """Drop the prefetched batches that may hold any of these rows, or with None all."""
        if ids is not None and not len(ids):
            return
        self._offers = {}
        for entry in list(self._ahead):
            end, parts, _ = entry
            held = (drawn[1] for part in parts for drawn in part.drawn)
            if ids is None or not end.done() or any(np.isin(each, ids).any() for each in held):
                self._ahead = deque(each for each in self._ahead if each is not entry)
                end.cancel()
                self._refund(parts)

    def stop_prefetching(self) -> None:
        self._prefetch = 0
        self.discard(None)

    def _start_ahead(self, draw: Draw) -> Ahead:
        """With recent offers, this needs no task and one round trip."""
        parts: list[Part] = []
        ready = [s for s in self._fleet.shards if s.is_present and _connection(s).has_slot("draw")]
        if not ready or ready != list(self._offers) or time.monotonic() > self._offers_end:
            return Ahead(self._fleet.tasks.spawn(self._draw_ahead(draw, parts)), parts, {})

        def arrive(shard: Shard, size: int, call: Call) -> None:
            del calls[shard]
            if end.done():
                self._refund_call(shard, draw, call)
                return
            if call.value:
                parts.append(Part(shard, size, call.value))
            if not calls:
                end.set_result(None)

        end, calls = asyncio.get_running_loop().create_future(), {}
        for shard, size in self._shares(draw.count, self._offers).items():
            message = _message(shard, msgspec.structs.replace(draw, count=size))
            if not (call := _connection(shard).start(self._table, *message)).done:
                calls[shard] = call
                call.on_done.append(functools.partial(arrive, shard, size))
        if not calls:  # None could be sent.
            end.set_result(None)
        return Ahead(end, parts, calls)

    async def _draw_ahead(self, draw: Draw, parts: list[Part]) -> None:
        try:
            await self._gather(draw, parts, Wait("", self._table, 0), None)
        except Exception:
            return  # The call that finds the batch short asks again, and raises.

    async def _gather(
        self, draw: Draw, parts: list[Part], wait: Wait, receipt: Receipt | None
    ) -> dict[Shard, tuple[int, float]]:
        """Fill `parts` up. If the shards cannot give that much now, return what each offers."""
        while missing := draw.count - _count(parts):
            offer = functools.partial(self._call, "offer", draw, missing, None)
            offers = await self._fleet.ask_some(wait, offer)
            is_free = draw == self._last and all(m == draw.count for m, _ in offers.values())
            self._offers = offers if is_free else {}
            self._offers_end = time.monotonic() + _OFFER_SECONDS
            if sum(most for most, _ in offers.values()) < missing:
                return offers
            shares = self._shares(missing, offers)

            async def fetch(shard: Shard, shares: dict[Shard, int] = shares) -> None:
                share = msgspec.structs.replace(draw, count=shares[shard])
                if drawn := await self._fetch(shard, share, receipt):
                    parts.append(Part(shard, share.count, drawn))

            await self._fleet.ask(shares, fetch)
            if missing == draw.count - _count(parts):
                await self._fleet.pause(wait, "others have drawn what the shards offered")
        return {}

    def _shares(self, count: int, offers: dict[Shard, tuple[int, float]]) -> dict[Shard, int]:
        """Rows fall to shards in proportion to their totals. Others fill what one cannot give."""
        most, totals = (np.array(each) for each in zip(*offers.values(), strict=True))
        shares = np.zeros(len(offers), np.int64)
        while missing := count - shares.sum():
            chances = np.maximum(totals, 5e-324) * (shares < most)
            chances /= chances.max()
            shares = np.minimum(
                shares + self._rng.multinomial(missing, chances / chances.sum()), most
            )
        return {shard: share for shard, share in zip(offers, shares.tolist(), strict=True) if share}

    async def _until_more(
        self, draw: Draw, missing: int, offers: dict[Shard, tuple[int, float]], wait: Wait
    ) -> None:
        """The sum cannot be enough before some shard has made up its share of the shortfall."""
        share = math.ceil((missing - sum(most for most, _ in offers.values())) / len(offers))

        def until_share(shard: Shard) -> Any:
            count = offers[shard][0] + share
            return self._call("await_offer", draw, count, seconds_left(wait), shard)

        await self._fleet.ask(offers, until_share, patience=_ANY_SILENCE, race=True)

    def _call(
        self, operation: str, draw: Draw, count: int, timeout: float | None, shard: Shard
    ) -> Any:
        kind = "take" if isinstance(draw, TakeRequest) else draw.operation
        least = math.ceil(draw.count / len(self._fleet.shards))  # what some shard has to give
        options = (
            (draw.max_tokens, draw.missing) if isinstance(draw, TakeRequest) else draw.args()[1:]
        )
        args = ((kind, options, count, least), np.empty(0, np.int64))
        return shard.client._call(operation, self._table, timeout, lambda _: args)

    async def _fetch(self, shard: Shard, draw: Draw, receipt: Receipt | None) -> list[Drawn] | None:
        """Draw without waiting for rows, however long their journey takes."""
        session = shard.client._session
        if not self._consumes:
            message = _message(shard, draw)
            call = await session.connection.submit(wait := Wait("", self._table, None), *message)
            try:
                return await session.connection.outcome(call, wait)  # type: ignore[no-any-return]
            except BaseException:
                self._refund_call(shard, draw, call)
                raise
        fetcher = await session.table(self._table).open_fetcher(Wait("", self._table, None))
        wait = Wait("", self._table, 0)
        wait.grace_end = asyncio.get_running_loop().time() + 1e9
        try:
            if isinstance(draw, TakeRequest):
                return await fetcher.take(draw, wait, receipt)
            return await fetcher.draw(draw, wait, receipt)
        except TimeoutError:
            return None

    def _refund_call(self, shard: Shard, draw: Draw, call: Call) -> None:
        if not call.done:
            call.on_done.append(functools.partial(self._refund_call, shard, draw))
        elif call.value:
            self._refund([Part(shard, draw.count, call.value)])

    def _refund(self, parts: list[Part]) -> None:
        """Nobody will read these rows, so no limiter may count them."""
        for shard, _, drawn in () if self._consumes else parts:
            if shard.is_open and (connection := _connection(shard)).has_slot("refund"):
                connection.start(self._table, "refund", sum(int((d[1] >= 0).sum()) for d in drawn))
        parts.clear()

    def _merged(self, draw: Draw, parts: list[Part]) -> list[Drawn]:
        drawn = [each for part in sorted(parts, key=lambda p: p.shard.index) for each in part.drawn]
        if len(drawn) == 1 or isinstance(draw, GroupDraw):
            return drawn
        columns = join_columns([from_portable(each[0]) for each in drawn])
        ids, masses, mask = (
            None if drawn[0][n] is None else np.concatenate([each[n] for each in drawn])
            for n in (1, 2, 3)
        )
        if self._is_random and type(draw) is Draw:  # Any slice of it should be a fair draw too.
            order = self._rng.permutation(draw.count)
            columns, ids, masses = (
                None if c is None else picked(c, order) for c in (columns, ids, masses)
            )
        assert ids is not None
        return [(columns, ids, masses, mask)]


def join_columns(parts: list[Any]) -> Any:
    outlines = [outline(columns) for columns in parts]
    for other in outlines[1:]:
        if other != outlines[0]:
            raise SchemaError(
                f"the shards' first rows gave them different schemas: {outlines[0]!s:.500} and "
                f"{other!s:.500}. Give their buffers the same schema=."
            )
    return joined(*parts)


async def _arrival(ahead: Ahead) -> None:
    """Wait for its parts, unless a shard that owes one goes away."""
    since = time.monotonic()
    try:
        while not ahead.end.done():
            done, _ = await asyncio.wait([ahead.end], timeout=TICK)
            if not done and [s for s in ahead.calls if not s.look(since, PROMPT_SECONDS)]:
                break
    finally:
        ahead.end.cancel()


def _connection(shard: Shard) -> Connection:
    return shard.client._session.connection


def _message(shard: Shard, draw: Draw) -> tuple[Any, ...]:
    return "draw", draw.operation, draw.args(), False, shard.client._max_message_bytes


def _count(parts: list[Part]) -> int:
    return sum(part.size for part in parts)
