"""The buffer that a user would write by hand: an array for each field, and no checks."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from bench.replay.libraries import call_with_each
from bench.replay.rows import Columns, Rows, pieces, singles


class Uniform:
    def __init__(self, rows: Rows, width: int = 1) -> None:
        self._capacity, self._width, self._next = rows.capacity, width, 0
        self._columns = {
            name: np.empty((rows.capacity, *value.shape), value.dtype)
            for name, value in rows.example.items()
        }
        self._random = np.random.default_rng(0)
        for chunk in rows.chunks():
            self._extend(chunk)

    def _add(self, row: Mapping[str, Any]) -> None:
        index = self._next
        for name, column in self._columns.items():
            column[index] = row[name]
        self._next = (index + 1) % self._capacity

    def _extend(self, chunk: Columns) -> None:
        start, stop = self._next, self._next + len(chunk["reward"])
        place = slice(start, stop) if stop <= self._capacity else self._wrapped(start, stop)
        for name, column in self._columns.items():
            column[place] = chunk[name]
        self._next = stop % self._capacity

    def _wrapped(self, start: int, stop: int) -> Any:
        return np.arange(start, stop) % self._capacity

    def _sample(self, size: int) -> Columns:
        indices = self._random.integers(self._capacity, size=size)
        # `take` is faster than indexing with an array.
        return {name: column.take(indices, 0) for name, column in self._columns.items()}

    def writer(self, columns: Columns) -> Callable[[], None]:
        if self._width == 1:
            return call_with_each(self._add, singles(columns))
        return call_with_each(self._extend, pieces(columns, self._width))

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        return partial(self._sample, batch_size)

    def columns(self, batch: Any) -> Columns:
        return dict(batch)
