"""Sampling records from a full `DequeBuffer`, and from a `collections.deque`."""

import random
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from bench.harness import Corrupt, seconds_per_call
from rbcore import BufferedData, DequeBuffer

Sample = Callable[[int], list[BufferedData]]


def ours(capacity: int, pushes: int, deletes: int = 0) -> Sample:
    buffer = DequeBuffer(capacity)
    for number in range(pushes):
        buffer.push(number)
    if deletes:
        buffer.delete([record.index for record in buffer.sample(deletes)])
    return buffer.sample


def indexed_deque(capacity: int, pushes: int) -> Sample:
    records = (BufferedData(number, uuid.uuid4().hex, {}) for number in range(pushes))
    return partial(random.sample, deque(records, capacity))


STORES: dict[str, Callable[[int, int], Sample]] = {
    "rbcore": ours,
    "rbcore, a tenth deleted": lambda capacity, pushes: ours(capacity, pushes, capacity // 10),
    "collections.deque": indexed_deque,
}


@contextmanager
def sample(store: str, capacity: int, batch_size: int) -> Iterator[Callable[[float], float]]:
    dropped = capacity // 10
    draw = partial(STORES[store](capacity, capacity + dropped), batch_size)

    def run_round(seconds: float) -> float:
        positions = {record.data - dropped for record in draw()}
        if len(positions) != batch_size:
            raise Corrupt("a batch is short, or repeats a record")
        if {4 * position // capacity for position in positions} != {0, 1, 2, 3}:
            raise Corrupt("a batch holds a dropped record, or misses a quarter of the buffer")
        return seconds_per_call(draw, seconds)

    yield run_round
