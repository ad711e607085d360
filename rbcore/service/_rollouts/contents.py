"""What each change means to a `RolloutQueue`, beyond what it means to any queue."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from rbcore import SnapshotError
from rbcore._buffer import ArrayBuffer
from rbcore._rows.portable import picked
from rbcore._rows.schema import Rows
from rbcore.service._rollouts.groups import Group, Groups, Key, Saved
from rbcore.service._rollouts.rules import TOKENS, VERSION, Rules
from rbcore.service._table.changes import (
    NO_CALL,
    Ack,
    Add,
    AddAhead,
    Change,
    Clear,
    Delete,
    Drop,
    Ids,
    Leave,
    PassOver,
    Release,
    ReleaseLate,
    Settle,
    SkipIds,
    Take,
    TakeLate,
    Update,
)
from rbcore.service._table.contents import Contents
from rbcore.service._table.leases import Lease, Leases


class State(msgspec.Struct):
    """What a snapshot's metadata keeps of it."""

    group_by: str | None
    group_size: int
    groups: list[Saved]
    lacking: dict[str, list[int]]
    stale: int
    expired: int
    version: int = 1


# Each lease of a late field as its holder, call, field and ids; and `ahead`.
_Dealings = tuple[list[tuple[int, int, str, list[int]]], dict[int, list[int]]]


class RolloutContents(Contents):
    """Attributes:
    late_leases: by field, who works on which rows.
    ahead: by client, the positions beyond its `written` of the rows that are in already.
    """

    def __init__(self, buffer: ArrayBuffer, rules: Rules) -> None:
        self.rules = rules
        super().__init__(buffer)
        self.core.checker.late = rules.late

    def forget(self) -> None:
        super().forget()
        self.stale = self.expired = 0
        self.ahead: dict[int, set[int]] = {}
        self._forget_rows()

    def _forget_rows(self) -> None:
        self.groups = Groups(self.rules)
        self.late_leases = {name: Leases() for name in self.rules.late}

    def all_leases(self) -> Iterator[Lease]:
        for leases in self.leases, *self.late_leases.values():
            yield from leases

    def keys_and_versions(self, rows: Rows, start: int, stop: int) -> tuple[list[Key], list[int]]:
        rules, values, zeros = self.rules, self.core.checker.values, [0] * (stop - start)
        keys: Any = zeros if rules.group_by is None else values(rows, rules.group_by, start, stop)
        return keys, values(rows, VERSION, start, stop) if rules.has_version else zeros

    def _apply(self, change: Change, author: int, call: int) -> int:
        match change:
            case Add():
                return self._add(change, author)
            case Take():
                self.groups.take(change.ids.tolist())
            case Ack() | Delete():
                change = type(change)(self._remove(change.ids))
            case Drop():
                ids = self._remove(change.ids)
                self.stale += 0 if change.expired else len(ids)
                self.expired += len(ids) if change.expired else 0
                change = Delete(ids)
            case Release(ids=None) | Leave():
                for leases in self.late_leases.values():
                    leases.end(leases.rows_of(author, drawn=False))
                if isinstance(change, Leave):
                    self.ahead.pop(author, None)
            case Release():
                assert change.ids is not None
                change = Release(self._whole(change.ids)[1])
            case Settle(delivered=False):
                for leases in self.late_leases.values():
                    if (lease := leases.get(author, change.call)) is not None:
                        leases.end(lease.rows)
            case Clear():
                self._forget_rows()
            case SkipIds():
                saved, self.groups = self.groups.save(), Groups(self.rules)
                self.groups.restore(*saved, change.count)
            case Update() | TakeLate() | ReleaseLate() | PassOver():
                self._apply_own(change, author, call)
                return 0
        return super()._apply(change, author, call)

    def _apply_own(
        self, change: Update | TakeLate | ReleaseLate | PassOver, author: int, call: int
    ) -> None:
        account = self._account(author)
        match change:
            case Update():
                self._update(change)
            case ReleaseLate():
                self.core.count_stale(change.ids)
                self.late_leases[change.field].end(change.ids, author)
            case TakeLate():
                self.late_leases[change.field].add(author, call, change.ids, False)
                return
            case PassOver():
                self.ahead.get(author, set()).discard(account.written)
                account.written += 1
        if call != NO_CALL:
            account.last_call = call

    def _add(self, change: Add, author: int) -> int:
        rows, start, stop = change.rows, change.start, change.stop
        first_id = super()._apply(change, author, NO_CALL)
        keys, versions = self.keys_and_versions(rows, start, stop)
        tokens = [0] * len(keys)
        if self.rules.has_tokens:
            tokens = self.core.checker.lengths(rows, TOKENS, start, stop)
        self.groups.add(first_id, keys, versions, tokens)
        if isinstance(change, AddAhead) and author:
            self.accounts[author].written -= stop - start
            self.ahead.setdefault(author, set()).add(change.position)
        return first_id

    def _update(self, change: Update) -> None:
        ids = change.ids.tolist()
        self.core.count_stale(change.ids[change.ids != -1])
        for name, column in change.columns.items():
            lacking, places = self.groups.lacking[name], dict[int, int]()
            for place, row_id in enumerate(ids):
                if row_id in lacking:
                    places.setdefault(row_id, place)  # The first value stays.
            rows = np.array(list(places), np.int64)
            if places:
                some = column if len(rows) == len(ids) else picked(column, list(places.values()))
                self.core.update(rows, {name: some})
            self.late_leases[name].end(rows)
            self.groups.fill(name, places)

    def _whole(self, ids: Ids) -> tuple[list[Group], Ids]:
        """Return these rows' groups, and all their rows with those of `ids` that have gone."""
        given = ids.tolist()
        groups = self.groups.around(given)
        gone = [row_id for row_id in given if row_id not in self.groups.of]
        return groups, np.array([i for group in groups for i in group.ids] + gone, np.int64)

    def _remove(self, ids: Ids) -> Ids:
        groups, rows = self._whole(ids)
        for group in groups:
            self.groups.remove(group)
        for leases in self.late_leases.values():
            if leases:
                leases.end(rows)
        return rows

    def _give_back(self, rows: Ids) -> None:
        super()._give_back(rows)
        self.groups.give_back(rows.tolist())

    # Snapshots

    def save_state(self) -> State:
        rules = self.rules
        return State(
            rules.group_by, rules.group_size, *self.groups.save(), self.stale, self.expired
        )

    def restore_state(self, saved: Any) -> None:
        if saved is None:
            raise SnapshotError("it is of another kind of table than a RolloutQueue.")
        state, rules = msgspec.convert(saved, State), self.rules
        if state.version != 1:
            raise SnapshotError("its rollouts come from a newer release. Upgrade aionet-rl.")
        found = (state.group_by, state.group_size, tuple(sorted(state.lacking)))
        if found != (own := (rules.group_by, rules.group_size, rules.late)):
            raise SnapshotError(
                f"its group_by, group_size and late are {found}, but this queue's are {own}. "
                "Make the queue with the saved ones."
            )
        held = self.core.ids().tolist()
        is_sound = sorted(i for ids, *_ in state.groups for i in ids) == held
        is_sound &= all(0 < len(ids) <= rules.group_size for ids, *_ in state.groups)
        if not (is_sound and set().union(*state.lacking.values()) <= set(held)):
            raise SnapshotError("its groups do not fit its rows. Put back a copy.")
        self.groups.restore(state.groups, state.lacking)
        self.stale, self.expired = state.stale, state.expired

    def save_dealings(self) -> _Dealings:
        leases = [
            (each.holder, each.call, name, each.rows.tolist())
            for name, held in self.late_leases.items()
            for each in held
        ]
        return leases, {author: sorted(places) for author, places in self.ahead.items()}

    def restore_dealings(self, saved: Any) -> None:
        leases, ahead = msgspec.convert(saved, _Dealings)
        for holder, call, name, ids in leases:
            self.apply(TakeLate(name, np.array(ids, np.int64)), holder, call)
        self.ahead = {author: set(places) for author, places in ahead.items()}
