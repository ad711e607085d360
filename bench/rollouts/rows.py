"""The rollouts, and what every contender's round does with them."""

from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Any

import numpy as np

from bench.harness import Corrupt
from bench.journal.rows import require_each_once
from bench.replay.rows import Numbers
from bench.storage.lengths import lengths_of

GROUP, BATCH, CAPACITY = 8, 64, 4096
READY_GROUPS = 127  # a prime, so that no batch can pass for its neighbour


def tokens_of(number: int) -> Any:
    first = number % (READY_GROUPS * GROUP)
    return np.arange(first, first + int(lengths_of(np.array(first))), dtype=np.int32)


def ready_groups() -> list[tuple[Any, Numbers]]:
    """Return each group's tokens, joined, and their offsets."""
    groups = []
    for first in range(0, READY_GROUPS * GROUP, GROUP):
        rows = [tokens_of(number) for number in range(first, first + GROUP)]
        groups.append((np.concatenate(rows), np.cumsum([0, *map(len, rows)])))
    return groups


def groups_of(rows: range, ready: Sequence[Any]) -> Iterator[dict[str, Any]]:
    """`ready` is `ready_groups()`, in the form that the contender takes."""
    for first in rows[::GROUP]:
        prompt = first // GROUP
        yield {
            "number": np.arange(first, first + GROUP),
            "prompt": np.full(GROUP, prompt),
            "tokens": ready[prompt % READY_GROUPS],
        }


class Tally:
    """Sizes each round from the last one's rate, times it, and checks what came."""

    def __init__(self) -> None:
        self._rows, self._rate, self._began = range(0), 1000.0, 0.0

    def begin(self, seconds: float) -> range:
        count = BATCH * (1 + int(self._rate * seconds / BATCH))
        self._rows, self._began = range(self._rows.stop, self._rows.stop + count), monotonic()
        return self._rows

    def end(self, numbers: Sequence[Numbers], last_tokens: Any) -> float:
        """Take each batch's numbers, and the last batch's tokens. Return the rate."""
        self._rate = len(self._rows) / (monotonic() - self._began)
        require_each_once(np.concatenate(numbers), self._rows.start, self._rows.stop)
        for number, tokens in zip(numbers[-1], last_tokens, strict=True):
            if not np.array_equal(tokens, tokens_of(number)):
                raise Corrupt(f"rollout {number} has other tokens than were put")
        return self._rate
