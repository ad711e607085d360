"""Which rows belong together, what they still lack, and which groups are next for the learner."""

import bisect
import time
from collections.abc import Iterable, Sequence

from rbcore.service._rollouts.rules import Rules

Key = int | str
Saved = tuple[list[int], Key, int, int]  # a group's ids, key, version and tokens


class Group:
    """`lacking` counts the late values that it has yet to get, those of rows to come included."""

    __slots__ = ("ids", "key", "lacking", "since", "taken_at", "tokens", "version")

    def __init__(self, key: Key, version: int, lacking: int) -> None:
        self.key, self.version, self.lacking = key, version, lacking
        self.ids: list[int] = []
        self.tokens = 0
        self.since = time.monotonic()
        self.taken_at = -1  # the newest version when it was last taken


class Groups:
    """Every held row is in one group, which is incomplete, ready or taken.

    Attributes:
        of: each row's group.
        open: by key, the groups that lack rows.
        incomplete: those that lack rows or late values, oldest first.
        ready: the complete ones that nobody has taken, each behind its version and first id.
        lacking: for each late field, the rows without it, oldest first.
    """

    def __init__(self, rules: Rules) -> None:
        self.of: dict[int, Group] = {}
        self.open: dict[Key, Group] = {}
        self.incomplete: dict[Group, None] = {}
        self.ready: list[tuple[int, int, Group]] = []
        self.taken: set[Group] = set()
        self.lacking: dict[str, dict[int, None]] = {name: {} for name in rules.late}
        self._size = rules.group_size

    def __len__(self) -> int:
        return len(self.incomplete) + len(self.ready) + len(self.taken)

    @property
    def rows_in_full(self) -> int:
        """How many rows are in untaken groups that have all their rows."""
        return (len(self) - len(self.open) - len(self.taken)) * self._size

    def add(
        self, first_id: int, keys: Sequence[Key], versions: Sequence[int], tokens: Sequence[int]
    ) -> None:
        size, is_open, late = self._size, self.open, len(self.lacking)
        ids = range(first_id, first_id + len(keys))
        for row_id, key, version, length in zip(ids, keys, versions, tokens, strict=True):
            if (group := is_open.get(key)) is None:
                group = is_open[key] = Group(key, version, size * late)
                self.incomplete[group] = None
            group.ids.append(row_id)
            group.tokens += length
            group.version = min(group.version, version)
            self.of[row_id] = group
            if len(group.ids) == size:
                del is_open[key]
                if not late:
                    self._complete(group)
        for rows in self.lacking.values():
            rows.update(dict.fromkeys(ids))

    def fill(self, name: str, ids: Iterable[int]) -> None:
        """These rows lacked that field, and have it now."""
        for row_id in ids:
            del self.lacking[name][row_id]
            group = self.of[row_id]
            group.lacking -= 1
            if not group.lacking:
                self._complete(group)

    def around(self, ids: Iterable[int]) -> list[Group]:
        """Return the groups that these rows are in."""
        return [group for group in dict.fromkeys(map(self.of.get, ids)) if group is not None]

    def take(self, ids: Iterable[int]) -> None:
        for group in self.around(ids):
            self._leave_ready(group)
            self.taken.add(group)

    def give_back(self, ids: Iterable[int]) -> None:
        for group in self.around(ids):
            self.taken.remove(group)
            bisect.insort(self.ready, (group.version, group.ids[0], group))

    def remove(self, group: Group) -> None:
        if group in self.taken:
            self.taken.remove(group)
        elif group not in self.incomplete:
            self._leave_ready(group)
        else:
            del self.incomplete[group]
            if len(group.ids) < self._size:
                del self.open[group.key]
            for rows in self.lacking.values():
                for row_id in group.ids:
                    rows.pop(row_id, None)
        for row_id in group.ids:
            del self.of[row_id]

    def save(self) -> tuple[list[Saved], dict[str, list[int]]]:
        """Taken groups are saved as ready."""
        groups = [
            (g.ids.copy(), g.key, g.version, g.tokens) for g in dict.fromkeys(self.of.values())
        ]
        return groups, {name: list(rows) for name, rows in self.lacking.items()}

    def restore(self, groups: list[Saved], lacking: dict[str, list[int]], shift: int = 0) -> None:
        """Fill an empty one from `save`, with `shift` added to every id."""
        self.lacking = {name: dict.fromkeys(i + shift for i in lacking[name]) for name in lacking}
        for ids, key, version, tokens in groups:
            group = Group(key, version, (self._size - len(ids)) * len(lacking))
            group.ids, group.tokens = [i + shift for i in ids], tokens
            group.lacking += sum(i in rows for rows in self.lacking.values() for i in group.ids)
            self.of.update(dict.fromkeys(group.ids, group))
            self.incomplete[group] = None
            if len(ids) < self._size:
                self.open[key] = group
            elif not group.lacking:
                self._complete(group)

    def _complete(self, group: Group) -> None:
        del self.incomplete[group]
        bisect.insort(self.ready, (group.version, group.ids[0], group))

    def _leave_ready(self, group: Group) -> None:
        place = bisect.bisect_left(self.ready, (group.version, group.ids[0]))
        if self.ready[place][2] is not group:  # Only a forged journal gets here.
            raise ValueError("a group that is not ready has been taken")
        del self.ready[place]
