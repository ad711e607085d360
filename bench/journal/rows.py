"""Rows of 170 bytes. Each is a function of its number, which it carries."""

import numpy as np

from bench.harness import Corrupt
from bench.replay.rows import Columns, Numbers, require_equal, vector_rows

ROW = np.dtype(
    [
        ("number", "i8"),
        ("obs", "f4", 17),
        ("action", "f4", 6),
        ("next_obs", "f4", 17),
        ("terminated", "?"),
        ("truncated", "?"),
    ]
)
WIDEST = 4096
_PERIOD = 10_007  # a prime, so that no chunk can pass for its neighbour


def _repeating(numbers: Numbers) -> Columns:
    vectors = vector_rows(numbers % _PERIOD)
    columns = {name: vectors[name] for name in ("obs", "action", "next_obs")}
    return columns | {"terminated": vectors["done"], "truncated": numbers % _PERIOD % 7 == 0}


_POOL = _repeating(np.arange(_PERIOD + WIDEST))


class Source:
    """Gives rows in the order of their numbers, for next to no time."""

    def __init__(self, issued: int = 0) -> None:
        self.issued = issued

    def fresh(self, count: int) -> Columns:
        first, start = self.issued, self.issued % _PERIOD
        self.issued += count
        columns = {name: column[start : start + count] for name, column in _POOL.items()}
        return {"number": np.arange(first, first + count), **columns}


def checked_numbers(batch: Columns) -> Numbers:
    """Return the numbers of the rows in `batch`, or raise `Corrupt`."""
    numbers = batch["number"]
    require_equal(batch, {name: column[numbers % _PERIOD] for name, column in _POOL.items()})
    return numbers


def require_each_once(numbers: Numbers, start: int, stop: int) -> None:
    if not np.array_equal(np.sort(numbers), np.arange(start, stop)):
        raise Corrupt(f"the {stop - start} rows that were confirmed did not each come back once")
