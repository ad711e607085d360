"""Sampling rows that lie in files, while their pages are cached."""

import pkgutil
from contextlib import contextmanager

from bench.harness import seconds_per_call
from bench.journal.disk import new_folder
from bench.replay.operations import Rounds, check_draws
from bench.replay.rows import Rows
from bench.replay.steps import AtariSteps


@contextmanager
def sample(kind: str, schema: str, capacity: int, batch_size: int) -> Rounds:
    """Do the work of `bench.replay.operations.sample`, with a folder for the buffer."""
    rows = AtariSteps(schema, capacity, exact=True) if schema == "atari" else Rows(schema, capacity)
    with new_folder() as folder:
        buffer = pkgutil.resolve_name(f"bench.storage.libraries.{kind}")(rows, folder)
        draw = buffer.sampler(batch_size)

        def run_round(seconds: float) -> float:
            mean = seconds_per_call(draw, seconds)
            check_draws(buffer, rows, batch_size)
            return mean

        yield run_round
