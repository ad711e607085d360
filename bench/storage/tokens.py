"""Rows of 64 to 4,096 tokens, with a mean of 1,000: at their own lengths, or padded."""

from collections.abc import Mapping
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import numpy as np

import rbcore
from bench.harness import Corrupt, seconds_per_call
from bench.replay.memory import resident_bytes
from bench.replay.operations import Rounds, check_share
from bench.replay.rows import Numbers
from bench.storage.lengths import LONGEST, lengths_of

WIDTH = 64  # the rows of each `extend` and each batch
READY_CHUNKS = 8
CHECKED_BATCHES = 8


def columns_of(numbers: Numbers, *, padded: bool) -> dict[str, Any]:
    """Return these rows as the buffer takes and gives them. Tokens count up from the number."""
    lengths, places = lengths_of(numbers), np.arange(LONGEST, dtype=np.int32)
    is_token = places < lengths[:, None]
    tokens = (numbers.astype(np.int32)[:, None] + places) * is_token
    if padded:
        return {"number": numbers, "tokens": tokens, "length": lengths}
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return {"number": numbers, "tokens": rbcore.Ragged(tokens[is_token], offsets)}


def check_rows(batch: Mapping[str, Any], *, padded: bool) -> Numbers:
    """Return the numbers of the rows in `batch`, or raise `Corrupt`."""
    numbers: Numbers = batch["number"]
    if len(numbers) != WIDTH:
        raise Corrupt(f"a batch has {len(numbers)} rows, not {WIDTH}")
    for name, column in columns_of(numbers, padded=padded).items():
        pairs = [(batch[name], column)]
        if isinstance(column, rbcore.Ragged):
            pairs = [(batch[name].values, column.values), (batch[name].offsets, column.offsets)]
        if not all(np.array_equal(*pair) for pair in pairs):
            raise Corrupt(f"field {name!r} of a sampled row is not what was added")
    return numbers


class Filled:
    """A buffer that has been written three times over, so that old rows have given way."""

    def __init__(self, capacity: int, *, padded: bool) -> None:
        schema = {"number": ("int64", ()), "tokens": ("int32", (LONGEST if padded else None,))}
        if padded:
            schema["length"] = ("int64", ())
        self.buffer = rbcore.ReplayBuffer(capacity, schema=schema, seed=0)
        self.issued, self._padded = 0, padded
        while self.issued < 3 * capacity:
            self.buffer.extend(self.fresh())

    def fresh(self) -> dict[str, Any]:
        self.issued += WIDTH
        return columns_of(np.arange(self.issued - WIDTH, self.issued), padded=self._padded)

    def draw_checked(self) -> Numbers:
        if len(self.buffer) != self.buffer.capacity:
            raise Corrupt(f"the buffer holds only {len(self.buffer)} rows")
        batches = [self.buffer.sample(WIDTH) for _ in range(CHECKED_BATCHES)]
        return np.concatenate([check_rows(batch, padded=self._padded) for batch in batches])


@contextmanager
def add(capacity: int, padded: bool) -> Rounds:
    """Add chunks to a full buffer. Padding them, or joining their rows, is not timed."""
    filled = Filled(capacity, padded=padded)

    def run_round(seconds: float) -> float:
        first, added = filled.issued, 0
        chunks = cycle([filled.fresh() for _ in range(READY_CHUNKS)])

        def write() -> None:
            nonlocal added
            filled.buffer.extend(next(chunks))
            added += WIDTH

        mean = seconds_per_call(write, seconds)
        check_share(filled.draw_checked() >= first, min(1, added / capacity))
        return mean

    yield run_round


@contextmanager
def sample(capacity: int, padded: bool) -> Rounds:
    """Draw uniform batches from a full buffer."""
    filled = Filled(capacity, padded=padded)

    def run_round(seconds: float) -> float:
        mean = seconds_per_call(lambda: filled.buffer.sample(WIDTH), seconds)
        ages = filled.issued - 1 - filled.draw_checked()
        if set(10 * ages // capacity) != set(range(10)):
            raise Corrupt("the rows drawn are not from all over the newest ones")
        return mean

    yield run_round


@contextmanager
def memory(capacity: int, padded: bool) -> Rounds:
    """Report the resident memory of a full buffer, as a share of its tokens' own bytes."""
    before = resident_bytes()
    filled = Filled(capacity, padded=padded)
    own_bytes = 4 * int(lengths_of(np.arange(filled.issued - capacity, filled.issued)).sum())

    def run_round(seconds: float) -> float:
        filled.draw_checked()
        return (resident_bytes() - before) / own_bytes

    yield run_round
