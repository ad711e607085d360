"""Rows that can be checked without a copy: each is a function of its number, which it carries."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.harness import Corrupt

Columns = Mapping[str, NDArray[Any]]

# Divides every capacity. It is also SB3's number of environments, its only way to add many rows.
CHUNK_ROWS = 1000


def vector_rows(numbers: NDArray[np.int64]) -> Columns:
    # Whole numbers below 2**24 are exact in float32, and differ from row to row in every place.
    base = numbers.astype(np.float32)[:, None]
    places = np.arange(40, dtype=np.float32) * 100_003
    return {
        "obs": base + places[:17],
        "action": base + places[17:23],
        "reward": numbers.astype(np.float32),
        "next_obs": base + places[23:],
        "done": numbers % 200 == 199,
    }


# In every schema, `reward` is the row's number.
SCHEMAS = {"vector": vector_rows}


class Rows:
    """The contents of a full buffer."""

    def __init__(self, schema: str, capacity: int) -> None:
        if capacity % CHUNK_ROWS:
            raise ValueError(f"capacity {capacity} must be a multiple of {CHUNK_ROWS}")
        self.capacity = capacity
        self._make = SCHEMAS[schema]
        self.example = {name: column[0] for name, column in self._make(np.arange(1)).items()}

    def chunks(self) -> Iterator[Columns]:
        for start in range(0, self.capacity, CHUNK_ROWS):
            yield self._make(np.arange(start, start + CHUNK_ROWS))

    def check(self, batch: Columns, size: int) -> NDArray[np.int64]:
        """Return the numbers of the rows in `batch`, or raise `Corrupt`."""
        if set(batch) != set(self.example):
            raise Corrupt(f"a batch has the fields {sorted(batch)}, not {sorted(self.example)}")
        rewards = batch["reward"].ravel()
        if len(rewards) != size:
            raise Corrupt(f"a batch has {len(rewards)} rows, not {size}")
        if not np.all((rewards >= 0) & (rewards < self.capacity)):
            raise Corrupt("a batch has a row that was never added")
        numbers = rewards.astype(np.int64)
        for name, expected in self._make(numbers).items():
            # Values only: some peers give a scalar an axis, or a flag as a float.
            if not np.array_equal(batch[name].ravel(), expected.ravel()):
                raise Corrupt(f"field {name!r} of a sampled row is not what was added")
        return numbers
