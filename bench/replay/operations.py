"""The operations that are timed, each written once for all libraries."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from bench.harness import Corrupt, seconds_per_call
from bench.replay.libraries import Buffer
from bench.replay.rows import Rows

CHECKED_ROWS = 4096


@contextmanager
def sample(
    library: str, schema: str, capacity: int, batch_size: int
) -> Iterator[Callable[[float], float]]:
    """Draw uniform batches, with replacement, from a full buffer."""
    rows = Rows(schema, capacity)
    buffer: Buffer = pkgutil.resolve_name(f"bench.replay.libraries.{library}:Uniform")(rows)
    draw = buffer.sampler(batch_size)

    def run_round(seconds: float) -> float:
        mean = seconds_per_call(draw, seconds)
        check_draws(buffer, rows, batch_size)
        return mean

    yield run_round


def check_draws(buffer: Buffer, rows: Rows, batch_size: int) -> None:
    """Require true rows from all over the buffer, in batches that later draws leave alone."""
    draw = buffer.sampler(batch_size)
    batches = [draw() for _ in range(max(2, CHECKED_ROWS // batch_size))]
    numbers = [rows.check(buffer.columns(batch), batch_size) for batch in batches]
    if len({drawn.tobytes() for drawn in numbers}) == 1:
        raise Corrupt("every batch has the same rows")
    if len(np.unique(np.concatenate(numbers) * 10 // rows.capacity)) < 10:
        raise Corrupt("a tenth of the buffer is never drawn")
