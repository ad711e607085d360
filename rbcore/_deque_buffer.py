"""A first-in first-out buffer of Python objects, with DI-engine's interface."""

import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np

from aionet._internal import check_count
from rbcore._objects.draws import copy_repeats, draw, is_enough, refuse_or_warn
from rbcore._objects.fast_copy import fastcopy
from rbcore._objects.groups import MetaIndex
from rbcore._objects.store import Positions, Store
from rbcore.buffer import Buffer, BufferedData, apply_middleware


class DequeBuffer(Buffer):
    """Holds references to the newest `size` objects pushed, less those deleted.

    Calls from several threads are safe: the buffer and its views share one lock, which is held
    while middleware runs.

    Args:
        size: the most records that it holds.
        sliced: make `sample(unroll_len=)` return aligned blocks, and not runs from any start.

    Raises:
        TypeError, ValueError: `size` is not a whole number of at least 1.

    Example::

        from rbcore import DequeBuffer

        buffer = DequeBuffer(1000)
        for step in range(100):
            buffer.push({"obs": step}, meta={"episode": step // 10})
        for record in buffer.sample(8):
            print(record.index, record.data, record.meta)
    """

    def __init__(self, size: int, sliced: bool = False) -> None:
        self.storage = Store(check_count("size", size, most=sys.maxsize))
        super().__init__(self.storage.maxlen)
        self.indices = Positions(self.storage)
        self.sliced = sliced
        self._meta_index = MetaIndex(self.storage)

    @property
    def _call_lock(self) -> AbstractContextManager[object]:
        return self.storage.lock

    @property
    def meta_index(self) -> dict[Any, Any]:
        """For each meta key that has been grouped on, its value in each record."""
        return self._meta_index.columns

    @meta_index.setter
    def meta_index(self, columns: Mapping[Any, Any]) -> None:
        with self._call_lock:
            self._meta_index.replace(columns)

    @apply_middleware("push")
    def push(self, data: Any, meta: dict[Any, Any] | None = None) -> BufferedData:
        """Append a record, dropping the oldest if the buffer is full, and return it.

        Args:
            data: any object. The buffer keeps a reference, and not a copy.
            meta: a dict of facts about it, for `groupby` and middleware.

        Raises:
            TypeError: `meta` is not a dict, or a value that is grouped on is not hashable.
        """
        meta = {} if meta is None else meta
        self.storage.check(meta)
        return self.storage.append(data, meta)

    @apply_middleware("sample")
    def sample(
        self,
        size: int | None = None,
        indices: Iterable[str] | None = None,
        replace: bool = False,
        sample_range: slice | None = None,
        ignore_insufficient: bool = False,
        groupby: Hashable | None = None,
        rolling_window: int | None = None,
        unroll_len: int | None = None,
    ) -> list[Any]:
        """Return `size` records, or that many lists of them with `groupby` or `rolling_window`.

        A record's first appearance is the stored object, and any later one is a copy.

        Args:
            size: how many records, or lists of them.
            indices: return the records with these ids, and draw nothing.
            replace: whether a record, group or window may come more than once.
            sample_range: only the records at these positions take part.
            ignore_insufficient: with too few records, warn and return an empty list.
            groupby: a meta key. Each list has the records that share one value of it.
            rolling_window: each list has up to this many consecutive records, of any groups.
            unroll_len: with `groupby`, each list has this many consecutive records of its group.

        Raises:
            AssertionError: the arguments contradict each other.
            KeyError: an id is unknown, or a drawn record lacks the `groupby` key.
            NotEnoughData: too few groups, or too few records without `ignore_insufficient`.
        """
        ids = _as_ids(indices) if isinstance(indices, np.ndarray) or indices else []
        window = _as_length("rolling_window", rolling_window)
        length = _as_length("unroll_len", unroll_len)
        _check_modes(size, ids, groupby, window, length)
        positions = self._positions(sample_range)
        if ids:
            return copy_repeats([self._find_among(positions, index) for index in ids])
        size = check_count("size", size, most=sys.maxsize)
        if groupby:
            return copy_repeats(self._sample_groups(positions, size, replace, groupby, length))
        if not is_enough(len(positions), size, replace):
            refuse_or_warn(size, len(positions), ignore_insufficient)
            return []
        if window:
            return copy_repeats(self._sample_windows(positions, size, replace, window))
        records = self._sample_records(positions, size, replace)
        return copy_repeats(records) if replace else records

    @apply_middleware("update")
    def update(self, index: str, data: Any = None, meta: dict[Any, Any] | None = None) -> bool:
        """Replace whichever of `data` and `meta` is not None. Return False for an unknown id.

        Args:
            index: the record's id.
            data, meta: the new values.

        Raises:
            TypeError: `meta` is not a dict, or a value that is grouped on is not hashable.
        """
        if index not in self.storage.serials:
            return False
        record = self.storage.find(index)
        if meta is not None:
            self.storage.set_meta(record, meta)
        if data is not None:
            record.data = data
        return True

    @apply_middleware("delete")
    def delete(self, indices: str | Iterable[str]) -> None:
        """Remove records. An unknown id is skipped, and raises nothing.

        Args:
            indices: one id, or several.
        """
        for index in dict.fromkeys(_as_ids(indices)):
            if index in self.storage.serials:
                self.storage.remove(self.storage.find(index))

    @apply_middleware("clear")
    def clear(self) -> None:
        """Remove every record. The middleware stays."""
        self.storage.clear()
        self._meta_index.replace({})

    def count(self) -> int:
        return len(self.storage)

    def get(self, idx: int) -> BufferedData:
        return self.storage[idx]

    def get_by_index(self, index: str) -> BufferedData:
        """Return the record with this id.

        Args:
            index: the record's id.

        Raises:
            KeyError: no record has it.
        """
        with self._call_lock:
            return self.storage.find(index)

    def import_data(
        self, data_with_meta: Iterable[BufferedData | tuple[Any, dict[Any, Any] | None]]
    ) -> None:
        """Push many records, past the middleware. Each gets a new id.

        Args:
            data_with_meta: `(data, meta)` pairs, or records from `export_data`, which are copied.

        Raises:
            TypeError: an item is neither, or `push` would refuse its meta. Then none goes in.
        """
        pairs = [_as_pair(item) for item in data_with_meta]
        with self._call_lock:
            for _, meta in pairs:
                self.storage.check(meta)
            for data, meta in pairs:
                self.storage.append(data, meta)

    def export_data(self) -> list[BufferedData]:
        """Return the stored records, oldest first."""
        return list(self.storage)

    def __iter__(self) -> Iterator[BufferedData]:
        return iter(self.storage)

    def __copy__(self) -> Self:
        view = object.__new__(type(self))
        vars(view).update(vars(self), middleware=[])
        return view

    def _positions(self, sample_range: slice | None) -> range:
        positions = range(self.storage.series.count)
        if not sample_range:
            return positions
        if not isinstance(sample_range, slice | range):
            raise TypeError(f"sample_range must be a slice, not {sample_range!r}.")
        return positions[sample_range.start : sample_range.stop : sample_range.step]

    def _is_whole(self, positions: range) -> bool:
        return len(positions) == self.storage.series.count

    def _find_among(self, positions: range, index: str) -> BufferedData:
        if not self._is_whole(positions) and self.storage.position_of(index) not in positions:
            raise KeyError(f"The record with the id {index!r} is outside sample_range.")
        return self.storage.find(index)

    def _sample_records(self, positions: range, size: int, replace: bool) -> list[BufferedData]:
        if self._is_whole(positions):
            return self.storage.series.sample(size, replace)
        return self.storage.series.take(positions[at] for at in draw(len(positions), size, replace))

    def _sample_windows(
        self, positions: range, size: int, replace: bool, window: int
    ) -> list[list[BufferedData]]:
        starts = draw(len(positions), size, replace)
        return [self.storage.series.take(positions[start : start + window]) for start in starts]

    def _sample_groups(
        self, positions: range, size: int, replace: bool, key: Hashable, length: int | None
    ) -> list[list[BufferedData]]:
        if self._is_whole(positions):
            groups = self._meta_index.groups(key)
        else:
            groups = self._meta_index.groups_among(key, positions)
        return groups.sample(size, replace, length, self.sliced)


def _as_ids(indices: str | Iterable[str]) -> list[str]:
    return [indices] if isinstance(indices, str) else list(indices)


def _as_length(what: str, value: int | None) -> int | None:
    return check_count(what, value, most=sys.maxsize) if value else None


def _as_pair(item: Any) -> tuple[Any, dict[Any, Any]]:
    if isinstance(item, BufferedData):
        return fastcopy.copy(item.data), fastcopy.copy(item.meta)
    try:
        data, meta = item
    except (TypeError, ValueError):
        raise TypeError(
            f"import_data takes records or (data, meta) pairs, and one {type(item).__name__} "
            "is neither. Nothing was changed."
        ) from None
    return data, {} if meta is None else meta


def _check_modes(
    size: int | None, ids: list[str], groupby: object, window: int | None, length: int | None
) -> None:
    # DI-engine programs expect AssertionError. An `assert` would vanish under `python -O`.
    if not size and not ids:
        raise AssertionError("sample needs a size or some indices.")
    if size and ids and size != len(ids):
        raise AssertionError(f"size is {size}, but there are {len(ids)} indices. Leave size out.")
    if bool(ids) + bool(groupby) + bool(window) > 1:
        raise AssertionError("sample takes only one of indices, groupby and rolling_window.")
    if length and not groupby:
        raise AssertionError("unroll_len needs groupby. Without groups, use rolling_window.")
