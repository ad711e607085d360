"""The two things that can be taken from a `RolloutQueue`: whole groups, and rows to work on."""

import itertools
import sys

import numpy as np

from rbcore._buffer import ArrayBuffer
from rbcore._core import Core
from rbcore.service._rollouts.contents import RolloutContents
from rbcore.service._rollouts.groups import Group
from rbcore.service._table.changes import Change, Ids, TakeLate
from rbcore.service._table.draws import Draw, Drawn


class GroupTake(Draw, frozen=True):
    contents: RolloutContents
    max_tokens: int | None

    def check(self, buffer: ArrayBuffer) -> None:
        rules = self.contents.rules
        if self.count % rules.group_size or self.count > rules.most_groups * rules.group_size:
            raise ValueError(
                f"a queue of {rules.size} rows in groups of {rules.group_size} can never give "
                f"{self}. Take a multiple of group_size that it can hold."
            )
        if self.max_tokens is not None and not rules.has_tokens:
            raise ValueError(
                "max_tokens counts the lengths of the field 'tokens', which must be an array that "
                "is not late. Add it to the schema."
            )

    def is_possible(self, core: Core) -> bool:
        if self.max_tokens is None:
            return len(self.contents.groups.ready) * self.contents.rules.group_size >= self.count
        return bool(self._groups())

    def choose(self, core: Core, most_bytes: int = sys.maxsize) -> list[Drawn]:
        ids = np.array([i for group in self._groups() for i in group.ids], np.int64)
        return [(core.get(ids, most_bytes), ids, None, None)]

    def _groups(self) -> list[Group]:
        """Return none if it has to wait."""
        wanted, room = self.count // self.contents.rules.group_size, self.max_tokens or sys.maxsize
        chosen: list[Group] = []
        for _, _, group in self.contents.groups.ready:
            room -= group.tokens
            if room < 0 and chosen:
                return chosen
            chosen.append(group)
            if room <= 0 or len(chosen) == wanted:
                return chosen
        return []


class LateTake(Draw, frozen=True):
    contents: RolloutContents
    field: str

    def __str__(self) -> str:
        return f"up to {self.count} rows that lack {self.field!r}"

    def check(self, buffer: ArrayBuffer) -> None:
        """One row is enough for it."""

    def is_possible(self, core: Core) -> bool:
        leased = sum(lease.count for lease in self.contents.late_leases[self.field])
        return len(self.contents.groups.lacking[self.field]) > leased

    def choose(self, core: Core, most_bytes: int = sys.maxsize) -> list[Drawn]:
        lacking = self.contents.groups.lacking
        leased = {i for lease in self.contents.late_leases[self.field] for i in lease.rows.tolist()}
        free = itertools.filterfalse(leased.__contains__, lacking[self.field])
        chosen = list(itertools.islice(free, self.count))
        columns = core.get(ids := np.array(chosen, np.int64), most_bytes)
        for name, rows in lacking.items():
            if not rows.keys().isdisjoint(chosen):
                del columns[name]  # Its blanks would pass for values.
        return [(columns, ids, None, None)]

    def lease(self, ids: Ids, drawn: bool) -> Change:
        return TakeLate(self.field, ids)
