"""The records that a buffer and its views share."""

import operator
import os
import weakref
from collections.abc import Iterator
from typing import Any

from rbcore._objects.fork_lock import Locked
from rbcore._objects.series import Series
from rbcore.buffer import BufferedData


class Watcher:
    """Follows every change to a store, whichever view makes it. Only `_check_meta` may raise.

    The hooks have underscores because an exported middleware inherits them.
    """

    def _check_meta(self, meta: dict[Any, Any]) -> None:
        """Refuse a meta before it is stored."""

    def _on_add(self, record: BufferedData) -> None:
        """The record is now the newest."""

    def _on_change(self, record: BufferedData) -> None:
        """The record has a new meta."""

    def _on_remove(self, record: BufferedData) -> None:
        """The record is about to go."""

    def _on_clear(self) -> None:
        """Every record has gone."""


class Store(Locked):
    """A read-only sequence to users. Callers of its other methods hold `lock`."""

    def __init__(self, maxlen: int) -> None:
        self.maxlen = maxlen
        self._make_lock()
        self.series = Series()
        self.serials: dict[str, int] = {}
        self._next_serial = 0
        # Weak, so that the middleware of a discarded view goes with it.
        self._watchers: list[weakref.ref[Watcher]] = []

    def __len__(self) -> int:
        with self.lock:
            return self.series.count

    def __iter__(self) -> Iterator[BufferedData]:
        with self.lock:
            return iter(self.series.all())

    def __getitem__(self, position: int) -> BufferedData:
        position = operator.index(position)
        with self.lock:
            count = self.series.count
            if not -count <= position < count:
                raise IndexError(f"Position {position} is outside a buffer of {count} records.")
            return self.series.at(position % count)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": None, "_real_lock": None, "_watchers": self._live_watchers()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_lock()
        self._watchers = [weakref.ref(watcher) for watcher in state["_watchers"]]

    def watch(self, watcher: Watcher) -> None:
        """Show `watcher` the records held, and from now on every change."""
        with self.lock:
            records = self.series.all()
            for record in records:
                watcher._check_meta(record.meta)
            for record in records:
                watcher._on_add(record)
            self._watchers = [weakref.ref(each) for each in (*self._live_watchers(), watcher)]

    def unwatch(self, watcher: Watcher) -> None:
        self._watchers = [each for each in self._watchers if each() is not watcher]

    def serial_of(self, index: str) -> int:
        try:
            return self.serials[index]
        except KeyError:
            raise KeyError(f"No record has the id {index!r}: it may have been dropped.") from None

    def find(self, index: str) -> BufferedData:
        return self.series.find(self.serial_of(index))

    def position_of(self, index: str) -> int:
        return self.series.position_of(self.serial_of(index))

    def check(self, meta: dict[Any, Any]) -> None:
        if not hasattr(meta, "keys"):
            raise TypeError(f"meta must be a dict, not {type(meta).__name__}. Nothing was changed.")
        for watcher in self._live_watchers():
            watcher._check_meta(meta)

    def append(self, data: Any, meta: dict[Any, Any]) -> BufferedData:
        """Store a record whose meta has passed `check`."""
        if self.series.count == self.maxlen:
            self.remove(self.series.at(0))
        record = BufferedData(data, os.urandom(16).hex(), meta)
        self.serials[record.index] = self._next_serial
        self.series.add(self._next_serial, record)
        self._next_serial += 1
        for watcher in self._live_watchers():
            watcher._on_add(record)
        return record

    def set_meta(self, record: BufferedData, meta: dict[Any, Any]) -> None:
        self.check(meta)
        record.meta = meta
        for watcher in self._live_watchers():
            watcher._on_change(record)

    def remove(self, record: BufferedData) -> None:
        for watcher in self._live_watchers():
            watcher._on_remove(record)
        self.series.remove(self.serials.pop(record.index))

    def clear(self) -> None:
        self.series = Series()
        self.serials.clear()
        for watcher in self._live_watchers():
            watcher._on_clear()

    def _live_watchers(self) -> list[Watcher]:
        return [watcher for each in self._watchers if (watcher := each()) is not None]


class Positions:
    """Where each id stands now."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __len__(self) -> int:
        return len(self._store)

    def has(self, key: str) -> bool:
        with self._store.lock:
            return key in self._store.serials

    def get(self, key: str) -> int:
        with self._store.lock:
            return self._store.position_of(key)
