"""Decides which rollouts go in, which are dropped, and when more are wanted."""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from aionet._internal import Signal, check_count, get_logger
from rbcore.service._rollouts.contents import RolloutContents
from rbcore.service._rollouts.feed import RolloutFeed
from rbcore.service._rollouts.groups import Group
from rbcore.service._rollouts.reservations import Reservations
from rbcore.service._rollouts.takes import GroupTake, LateTake
from rbcore.service._table.changes import (
    LOCAL,
    NO_CALL,
    Ack,
    Change,
    Drop,
    Ids,
    Leave,
    ReleaseLate,
    Settle,
    Take,
)
from rbcore.service._table.draws import Draw
from rbcore.service._table.gate import Feed, Gate, OnInsert
from rbcore.service._table.limiters import Queue

_log = get_logger(__name__)

_LEAST_DELAY = 0.002


class RolloutGate(Gate):
    contents: RolloutContents

    def __init__(self, contents: RolloutContents, limiter: Queue) -> None:
        super().__init__(contents, limiter)
        self._rules = contents.rules
        self._reservations = Reservations()
        self._reserving: deque[tuple[int, Signal]] = deque()
        # A version, and the rows that the learner has taken under it and acknowledged.
        self._spent = (0, 0)
        self._timer: tuple[asyncio.AbstractEventLoop, asyncio.TimerHandle] | None = None

    def newest(self) -> int:
        return 0 if self._rules.weights is None else self.version_of(self._rules.weights)

    def facts(self) -> dict[str, Any]:
        return {"group_size": self._rules.group_size, "max_lag": self._rules.max_lag}

    def status(self) -> dict[str, Any]:
        contents = self.contents
        return {
            "rows_stale": contents.stale,
            "rows_expired": contents.expired,
            "rows_reserved": self._reservations.rows,
            "rows_lacking": {name: len(rows) for name, rows in contents.groups.lacking.items()},
        }

    def describe(self) -> str:
        if self.paused:
            return "the queue is paused while it is restored"
        rules, groups, size = self._rules, self.contents.groups, self._rules.group_size
        parts = [f"{len(groups.ready) * size} rows are ready, and {len(groups.taken) * size} taken"]
        if groups.open:
            rows = sum(size - len(group.ids) for group in groups.open.values())
            parts.append(f"{len(groups.open)} groups wait for {rows} more rows")
        for name, lacking in groups.lacking.items():
            parts += [f"{len(lacking)} rows wait for the late field {name!r}"] if lacking else []
        if len(groups) >= rules.most_groups:
            parts.append("it is full")
        elif not (groups.incomplete or self._reserving):
            parts.append("it waits for more rows")
        if self._reservations.rows:
            parts.append(f"{self._reservations.rows} are reserved")
        weights = f"{rules.weights!r} is at version {self.newest()}"
        if self._reserving:
            parts.append(f"generators wait for fresh weights, as {weights}")
        if stale := self.contents.stale:
            parts.append(f"{stale} were dropped for want of fresh weights, and {weights}")
        return "; ".join(parts + ["writers wait for the disk"] * self.stalled)

    # What callers may ask

    def new_feed(
        self,
        author: int,
        owner: int,
        name: str,
        on_insert: OnInsert,
        on_reject: Callable[[Exception], None] | None = None,
    ) -> Feed:
        newest = (lambda: math.inf) if self._rules.weights is None else self.newest
        return RolloutFeed(author, owner, name, on_insert, on_reject, self.contents, newest)

    def as_take(self, count: Any, max_tokens: Any, missing: Any) -> Draw:
        count = check_count("batch_size", count)
        if missing is None:
            tokens = None if max_tokens is None else check_count("max_tokens", max_tokens)
            return GroupTake(count, False, self.contents, tokens)
        if max_tokens is not None:
            raise ValueError("max_tokens is for whole groups. Leave it out, or leave missing out.")
        count = min(count, self._rules.size)
        return LateTake(count, False, self.contents, self._rules.check_late(missing))

    def as_release(self, ids: Ids, missing: Any) -> Change:
        if missing is None:
            return super().as_release(ids, None)
        return ReleaseLate(self._rules.check_late(missing), ids)

    def check_draw(self, draw: Draw) -> None:
        if not isinstance(draw, GroupTake | LateTake):
            raise ValueError("a RolloutQueue gives whole groups, and is not sampled. Use take.")
        draw.check(self.contents.buffer)

    def check_update(self, fields: Collection[str]) -> None:
        for name in fields:
            self._rules.check_late(name)

    def knows(self, author: int) -> bool:
        return super().knows(author) or author in self._reservations.by_author

    def has_room(self) -> bool:
        return False  # That depends on the row's group.

    def is_next(self, draw: Draw) -> bool:
        if isinstance(draw, GroupTake) and not self.paused and self._drop_stale():
            self.settle()
            self._drop_stale()  # among the rows that have had room since
        return super().is_next(draw)

    def apply(self, change: Change, author: int = LOCAL, call: int = NO_CALL) -> int:
        match change:
            case Take():
                for group in self.contents.groups.around(change.ids.tolist()):
                    group.taken_at = self.newest()
            case Ack():
                groups, newest = self.contents.groups.around(change.ids.tolist()), self.newest()
                rows = sum(len(group.ids) for group in groups if group.taken_at == newest)
                self._spent = newest, self._rows_spent() + rows
            case Settle(delivered=False):
                self._reservations.cancel(author, change.call)
            case Leave():
                self._reservations.cancel(author)
        return super().apply(change, author, call)

    def begin_serving(self) -> None:
        super().begin_serving()
        for group in self.contents.groups.incomplete:
            group.since = time.monotonic()  # no writer could finish it meanwhile
        self.settle()

    def settle(self) -> None:
        super().settle()
        if self._reserving and self._is_wanted(self._reserving[0][0]):
            self._reserving[0][1].notify()
        self._watch_time()

    # Writing

    def _let_in(self) -> None:
        while not self.paused:
            idle = 0
            while idle < len(self.feeds):
                feed = self.feeds[0]
                assert isinstance(feed, RolloutFeed)
                if self.has_failed:
                    self.feeds.popleft().give_up()
                    continue
                idle = 0 if self._serve(feed) else idle + 1
                self.feeds.popleft()
                if feed.waiting:
                    self.feeds.append(feed)  # writers take turns
            if not (self._rows_awaited() and self._drop_stale()):
                return

    def _serve(self, feed: RolloutFeed) -> bool:
        """Return whether any of its rows has been dealt with."""
        if feed.pass_over():
            self._reservations.use(feed.author, not feed.was_ahead)
            return True
        if count := feed.rows_in_turn():
            if count := min(count, self._free_slots()):
                feed.insert_in_turn(count)
        elif (row := feed.row_ahead()) is not None and (count := min(1, self._free_slots())):
            feed.insert_ahead(*row)
        self._reservations.use(feed.author, count)
        return bool(count)

    def _free_slots(self) -> int:
        while not (room := self.contents.core.free_slots()):
            if not self._close_gaps():
                return 0
        if (room := min(room, self._disk_room())) <= 0:
            self.stalled = True
        return max(room, 0)

    # Dropping

    def _drop_stale(self) -> bool:
        if self._rules.max_lag is None:
            return False
        oldest = self.newest() - self._rules.max_lag
        ready = itertools.takewhile(lambda entry: entry[0] < oldest, self.contents.groups.ready)
        return self._drop([entry[2] for entry in ready], expired=False)

    def _drop(self, groups: list[Group], *, expired: bool) -> bool:
        if not groups:
            return False
        ids = np.array([i for group in groups for i in group.ids], np.int64)
        self.contents.apply(Drop(ids, expired))
        rules = self._rules
        cause = f"incomplete after {rules.expire} s" if expired else f"past max_lag={rules.max_lag}"
        _log.warning("rollouts dropped", cause=cause, groups=len(groups), rows=len(ids))
        return True

    def _watch_time(self) -> None:
        """See that incomplete groups and reservations end when their time is up."""
        loop = asyncio.get_running_loop()
        if self._rules.expire is None or self.paused or (self._timer and self._timer[0] is loop):
            return
        oldest = next(iter(self.contents.groups.incomplete), None)
        starts = [oldest.since if oldest else None, self._reservations.oldest()]
        if (since := min(filter(None, starts), default=None)) is not None:
            left = min(since + self._rules.expire - time.monotonic(), 1e9)
            self._timer = loop, loop.call_later(max(left, _LEAST_DELAY), self._on_time)

    def _on_time(self) -> None:
        self._timer = None
        if self._rules.expire is not None and not self.paused:
            before = time.monotonic() - self._rules.expire
            self._reservations.lapse(before)
            due = itertools.takewhile(lambda g: g.since <= before, self.contents.groups.incomplete)
            self._drop(list(due), expired=True)
            self.settle()

    # Reserving

    async def reserve(self, count: Any, author: int, call: int) -> None:
        count, rules = check_count("count", count, most=self._rules.size), self._rules
        if rules.max_lag is None:
            return  # No row is ever stale.
        if rules.rows_per_version is None:
            raise ValueError(
                "reserve must know how many rows the learner uses for each version. Make the "
                "queue with rows_per_version=."
            )
        self._reserving.append(entry := (count, Signal()))
        try:
            while not (self._reserving[0] is entry and self._is_wanted(count)):
                await entry[1].wait()
            self._reservations.add(author, call, count)
        finally:
            self._reserving.remove(entry)
            self.settle()

    def _is_wanted(self, count: int) -> bool:
        rules, groups, reserved = self._rules, self.contents.groups, self._reservations.rows
        assert rules.max_lag is not None
        assert rules.rows_per_version is not None
        if self.paused:
            return False
        # Acknowledged rows still count until the version that was trained on them is published.
        before = len(groups.of) + reserved + min(self._rows_spent(), rules.rows_per_version)
        if before + count <= (rules.max_lag + 1) * rules.rows_per_version:
            return True
        begun = self._reservations.begun(rules.group_size) if groups.open else 0
        return self._rows_awaited(unmet=True) > reserved + begun + groups.rows_in_full

    def _rows_spent(self) -> int:
        return self._spent[1] if self._spent[0] == self.newest() else 0

    def _rows_awaited(self, *, unmet: bool = False) -> int:
        """The size of the largest take of groups that waits, or of those that have to."""
        takes = [waiter.draw for waiter in self.waiters if isinstance(waiter.draw, GroupTake)]
        core = self.contents.core
        return max((t.count for t in takes if not (unmet and t.is_possible(core))), default=0)
