"""Rows that can be checked without a copy: each is a function of its number, which it carries."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.harness import Corrupt

Numbers = NDArray[np.int64]
Columns = Mapping[str, NDArray[Any]]  # flat: a nested field is named "outer.inner"

CHUNK_ROWS = 1000  # divides every capacity, and is a whole number of episodes
EPISODE_ROWS = 200

# Whole numbers below 2**24 are exact in float32, and differ from row to row in every place.
PLACES = np.arange(40, dtype=np.float32) * 100_003


def vector_rows(numbers: Numbers) -> Columns:
    base = numbers.astype(np.float32)[:, None]
    return {
        "obs": base + PLACES[:17],
        "action": base + PLACES[17:23],
        "reward": numbers.astype(np.float32),
        "next_obs": base + PLACES[23:],
        "done": numbers % EPISODE_ROWS == EPISODE_ROWS - 1,
    }


def episode_rows(numbers: Numbers) -> Columns:
    return {**vector_rows(numbers), "episode": numbers // EPISODE_ROWS}


def awkward_rows(numbers: Numbers) -> Columns:
    """Nested, in five types, with no width that is a power of two."""
    columns = dict(vector_rows(numbers))
    for name, offset in ("obs", 0), ("next_obs", 5):
        del columns[name]
        base = (numbers + offset).astype(np.int32)[:, None]
        columns[f"{name}.pose"] = base + np.arange(3) / 7
        columns[f"{name}.ranges"] = base.astype(np.int16) + np.arange(13, dtype=np.int16)
        columns[f"{name}.contacts"] = (base >> np.arange(5, dtype=np.int32)) & 1 == 1
        grid = base.astype(np.uint8) + np.arange(21, dtype=np.uint8)
        columns[f"{name}.grid"] = grid.reshape(-1, 3, 7)
    columns["action"] = np.ascontiguousarray(columns["action"][:, :3])
    return columns


# In every schema, `reward` is the row's number.
SCHEMAS = {"vector": vector_rows, "episodes": episode_rows, "awkward": awkward_rows}


class Rows:
    """What a buffer has been given, and what it must give back."""

    def __init__(self, schema: str, capacity: int) -> None:
        if capacity % CHUNK_ROWS:
            raise ValueError(f"capacity {capacity} must be a multiple of {CHUNK_ROWS}")
        self.schema, self.capacity = schema, capacity
        self.issued = capacity  # every row so far has a lower number
        self.example = {name: column[0] for name, column in self.make(0, CHUNK_ROWS).items()}

    def make(self, start: int, stop: int) -> Columns:
        return SCHEMAS[self.schema](np.arange(start, stop))

    def chunks(self) -> Iterator[Columns]:
        """Yield the rows that fill the buffer."""
        for start in range(0, self.capacity, CHUNK_ROWS):
            yield self.make(start, start + CHUNK_ROWS)

    def fresh(self, count: int) -> Columns:
        """Return rows that no buffer has seen yet."""
        self.issued += count
        return self.make(self.issued - count, self.issued)

    def check(self, batch: Columns, size: int) -> Numbers:
        """Return the numbers of the rows in `batch`, or raise `Corrupt`."""
        if set(batch) != set(self.example):
            raise Corrupt(f"a batch has the fields {sorted(batch)}, not {sorted(self.example)}")
        numbers = self._numbers(batch["reward"], size)
        require_equal(batch, SCHEMAS[self.schema](numbers))
        return numbers

    def _numbers(self, column: NDArray[Any], size: int) -> Numbers:
        if column.size != size:
            raise Corrupt(f"a batch has {column.size} rows, not {size}")
        if not np.all((column >= 0) & (column < self.issued)):
            raise Corrupt("a batch has a row that was never added")
        return column.ravel().astype(np.int64)


def require_equal(batch: Columns, expected: Columns) -> None:
    for name, column in expected.items():
        # Values only: some peers give a scalar an axis, or a flag as a float.
        if not np.array_equal(batch[name].ravel(), column.ravel()):
            raise Corrupt(f"field {name!r} of a sampled row is not what was added")


def pieces(columns: Columns, width: int) -> list[Columns]:
    starts = range(0, len(columns["reward"]), width)
    return [{name: column[i : i + width] for name, column in columns.items()} for i in starts]


def singles(columns: Columns) -> list[dict[str, Any]]:
    """Split into rows as an environment gives them: arrays, and Python's own scalars."""
    values = [column.tolist() if column.ndim == 1 else column for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        outer, _, inner = name.partition(".")
        if inner:
            tree.setdefault(outer, {})[inner] = value
        else:
            tree[name] = value
    return tree


def flatten(tree: Mapping[str, Any]) -> Columns:
    flat: dict[str, NDArray[Any]] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": np.asarray(leaf) for inner, leaf in value.items()}
        else:
            flat[name] = np.asarray(value)
    return flat
