"""One module for each library, with a class for each kind of buffer, built full from `Rows`.

The kinds are `Uniform`, `NStep` and `Stacked`, which are told how many rows each call will add;
`Windows`, which is told their length; and `Prioritized`, whose `learner(priorities)` returns a
call that samples, updates, and returns the batch.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from bench.replay.rows import Columns

ALPHA, BETA = 0.6, 0.4


class Buffer(Protocol):
    def writer(self, columns: Columns) -> Callable[[], None]:
        """Return a call that adds these rows, already in the form that the library takes."""

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        """Return the library's own call with its arguments bound, so that only it is timed."""

    def columns(self, batch: Any) -> Columns:
        """Convert what that call returned, for checking. This is not timed."""


def call_with_each(add: Callable[[Any], object], arguments: Sequence[Any]) -> Callable[[], None]:
    def write() -> None:
        for argument in arguments:
            add(argument)

    return write
