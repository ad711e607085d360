"""Records filed by the value of a meta key, so that groups are drawn without a scan."""

import enum
import random
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableSequence
from typing import Any

from rbcore._objects.draws import draw, is_enough, shortage
from rbcore._objects.series import Series
from rbcore._objects.store import Store, Watcher
from rbcore.buffer import BufferedData


class _Key(enum.Enum):
    MISSING = enum.auto()  # the group of the records that lack the key


class Group(Series):
    __slots__ = ("rank", "value")

    def __init__(self, value: object, rank: int) -> None:
        super().__init__()
        self.value = value
        self.rank = rank

    def run(self, length: int | None, sliced: bool) -> list[BufferedData]:
        """Return `length` consecutive members, or all of them."""
        if length is None:
            return self.all()
        last = self.count - length
        if sliced:
            start = min(random.randrange(self.count) // length * length, last)
        else:
            start = random.randint(0, last)
        return self.take(range(start, start + length))


class Groups(Watcher):
    """The groups of one key, largest first, so that those of a least size form a prefix."""

    def __init__(self, store: Store, key: Hashable) -> None:
        self._store = store
        self._key = key
        self._by_value: dict[object, Group] = {}
        self._by_id: dict[str, Group] = {}
        self._ranked: list[Group] = []
        self._larger_than = [0]  # for each size, the number of groups that exceed it

    def sample(
        self, count: int, replace: bool, length: int | None, sliced: bool
    ) -> list[list[BufferedData]]:
        while True:
            groups = self._draw(count, replace, length or 1)
            runs = [group.run(length, sliced) for group in groups]
            # A meta can be edited in place, without `update`. Never return it in its old group.
            moved = [record for run in runs for record in run if self._has_moved(record)]
            if not moved:
                break
            for record in moved:
                self._check_meta(record.meta)
                self._on_change(record)
        for group, run in zip(groups, runs, strict=True):
            if group.value is _Key.MISSING:
                raise KeyError(
                    f"Record {run[0].index} was drawn, but its meta lacks {self._key!r}. "
                    "Give every record the key to group by."
                )
        return runs

    def _draw(self, count: int, replace: bool, least: int) -> list[Group]:
        found = self._larger_than[min(least, len(self._larger_than)) - 1]
        if not is_enough(found, count, replace):
            raise shortage(count, found, "groups")
        return [self._ranked[rank] for rank in draw(found, count, replace)]

    def _check_meta(self, meta: dict[Any, Any]) -> None:
        try:
            hash(meta.get(self._key))
        except TypeError:
            raise TypeError(
                f"meta[{self._key!r}] is grouped on, so it must be hashable, such as a number or "
                f"a string, and not {type(meta[self._key]).__name__}. Nothing was changed."
            ) from None

    def _on_add(self, record: BufferedData) -> None:
        value = record.meta.get(self._key, _Key.MISSING)
        group = self._by_value.get(value)
        if group is None:
            group = self._by_value[value] = Group(value, len(self._ranked))
            self._ranked.append(group)
        self._move(group, self._larger_than[group.count])
        self._larger_than[group.count] += 1
        group.add(self._store.serials[record.index], record)
        if group.count == len(self._larger_than):
            self._larger_than.append(0)
        self._by_id[record.index] = group

    def _on_remove(self, record: BufferedData) -> None:
        group = self._by_id.pop(record.index)
        group.remove(self._store.serials[record.index])
        self._larger_than[group.count] -= 1
        self._move(group, self._larger_than[group.count])
        if not group.count:
            del self._by_value[self._ranked.pop().value]

    def _on_change(self, record: BufferedData) -> None:
        if self._has_moved(record):
            self._on_remove(record)
            self._on_add(record)

    def _has_moved(self, record: BufferedData) -> bool:
        value = record.meta.get(self._key, _Key.MISSING)
        return self._by_value.get(value) is not self._by_id[record.index]

    def _move(self, group: Group, rank: int) -> None:
        other = self._ranked[rank]
        self._ranked[rank], self._ranked[group.rank] = group, other
        group.rank, other.rank = rank, group.rank


class Column:
    """One meta key's value for each record, read from the records themselves."""

    def __init__(self, store: Store, key: Hashable) -> None:
        self._store = store
        self._key = key

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, position: int) -> Any:
        return self._store[position].meta.get(self._key)

    def __iter__(self) -> Iterator[Any]:
        return (record.meta.get(self._key) for record in self._store)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Iterable) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


class Mirror(Watcher):
    """Keeps a list of the user's equal to a `Column`."""

    def __init__(self, store: Store, key: Hashable, values: MutableSequence[Any]) -> None:
        self._store = store
        self._key = key
        self._values = values
        values.clear()

    def _on_add(self, record: BufferedData) -> None:
        self._values.append(record.meta.get(self._key))

    def _on_change(self, record: BufferedData) -> None:
        self._values[self._store.position_of(record.index)] = record.meta.get(self._key)

    def _on_remove(self, record: BufferedData) -> None:
        del self._values[self._store.position_of(record.index)]

    def _on_clear(self) -> None:
        self._values.clear()


class MetaIndex:
    """The keys that a store is grouped on."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._groups: dict[Hashable, Groups] = {}
        self._mirrors: list[Mirror] = []
        self.columns: dict[Any, Any] = {}

    def groups(self, key: Hashable) -> Groups:
        """Return all the groups of a key. Only the first call reads every record."""
        if key not in self._groups:
            groups = Groups(self._store, key)
            self._store.watch(groups)
            self._groups[key] = groups
            self.columns.setdefault(key, Column(self._store, key))
        return self._groups[key]

    def groups_among(self, key: Hashable, positions: range) -> Groups:
        """Return the groups that some of the records form, for one draw."""
        groups = Groups(self._store, key)
        for record in self._store.series.take(positions if positions.step > 0 else positions[::-1]):
            groups._check_meta(record.meta)
            groups._on_add(record)
        self.columns.setdefault(key, Column(self._store, key))
        return groups

    def replace(self, columns: Mapping[Any, Any]) -> None:
        columns = dict(columns)
        for watcher in (*self._groups.values(), *self._mirrors):
            self._store.unwatch(watcher)
        self._groups, self._mirrors, self.columns = {}, [], columns
        for key, values in columns.items():
            if isinstance(values, MutableSequence):
                self._mirrors.append(Mirror(self._store, key, values))
                self._store.watch(self._mirrors[-1])
            else:
                columns[key] = Column(self._store, key)
