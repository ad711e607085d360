"""The operations that are timed, each written once for all libraries."""

import math
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from bench.harness import Corrupt, seconds_per_call
from bench.replay.libraries import Buffer
from bench.replay.memory import resident_bytes
from bench.replay.rows import CHUNK_ROWS, EPISODE_ROWS, Numbers, Rows
from bench.replay.steps import AtariSteps, Steps, VectorSteps

Rounds = Iterator[Callable[[float], float]]

CHECKED_ROWS = 4096
CHECKED_STACKS = 512
# schema: (the class in each library that holds it, its steps)
TRANSITIONS = {"3-step": ("NStep", VectorSteps), "atari": ("Stacked", AtariSteps)}


def find(library: str, schema: str, capacity: int, kind: str = "Uniform") -> tuple[Any, Rows]:
    """Return a library's class for this work, and the rows to fill it with."""
    rows: Rows
    if schema in TRANSITIONS:
        kind, steps = TRANSITIONS[schema]
        rows = steps(schema, capacity, exact=library == "ours")
    else:
        rows = Rows(schema, capacity)
    return pkgutil.resolve_name(f"bench.replay.libraries.{library}:{kind}"), rows


@contextmanager
def add(library: str, schema: str, capacity: int, width: int) -> Rounds:
    """Add `width` rows a call to a full buffer."""
    kind, rows = find(library, schema, capacity)
    buffer: Buffer = kind(rows, width)
    count = rows.episode_rows if isinstance(rows, Steps) else max(EPISODE_ROWS, 4 * width)

    def run_round(seconds: float) -> float:
        first, added = rows.issued, 0
        write = buffer.writer(rows.fresh(count))

        def write_and_count() -> None:
            nonlocal added
            write()
            added += count

        mean = seconds_per_call(write_and_count, seconds)
        check_share(draw_checked(buffer, rows, 256) >= first, min(1, added / capacity))
        return mean * width / count

    yield run_round


@contextmanager
def sample(library: str, schema: str, capacity: int, batch_size: int) -> Rounds:
    """Draw uniform batches, with replacement, from a full buffer."""
    kind, rows = find(library, schema, capacity)
    buffer: Buffer = kind(rows)
    draw = buffer.sampler(batch_size)

    def run_round(seconds: float) -> float:
        mean = seconds_per_call(draw, seconds)
        check_draws(buffer, rows, batch_size)
        return mean

    yield run_round


@contextmanager
def prioritized(library: str, schema: str, capacity: int, batch_size: int) -> Rounds:
    """Draw a batch by priority, with its weights, and give its rows new priorities."""
    kind, rows = find(library, schema, capacity, "Prioritized")
    buffer = kind(rows)
    errors = np.random.default_rng(0).uniform(0.5, 2, batch_size).astype(np.float32)
    learn, favour = buffer.learner(errors), buffer.learner(errors * 1e9)

    def run_round(seconds: float) -> float:
        mean = seconds_per_call(learn, seconds)
        check_draws(buffer, rows, batch_size)
        favoured, following = (rows.check(buffer.columns(f()), batch_size) for f in (favour, learn))
        if np.isin(following, favoured).mean() < 0.5:
            raise Corrupt("rows with huge priorities are not drawn more often")
        for _ in range(20):  # draws the favoured rows that remain, and so restores them
            learn()
        return mean

    yield run_round


@contextmanager
def windows(library: str, schema: str, capacity: int, count: int, length: int) -> Rounds:
    """Draw runs of consecutive rows, each within one episode."""
    kind, rows = find(library, schema, capacity, "Windows")
    buffer: Buffer = kind(rows, length)
    draw = buffer.sampler(count * length)

    def run_round(seconds: float) -> float:
        mean = seconds_per_call(draw, seconds)
        runs = check_draws(buffer, rows, count * length).reshape(-1, length)
        if np.any(np.diff(runs) != 1) or np.any(np.diff(runs // EPISODE_ROWS)):
            raise Corrupt("a window is not consecutive within one episode")
        return mean

    yield run_round


@contextmanager
def memory(library: str, schema: str, capacity: int) -> Rounds:
    """Report the resident bytes that each row of a full buffer costs."""
    kind, rows = find(library, schema, capacity)
    rows.make(0, CHUNK_ROWS)
    before = resident_bytes()
    buffer: Buffer = kind(rows)

    def run_round(seconds: float) -> float:
        check_draws(buffer, rows, 32)
        return (resident_bytes() - before) / capacity

    yield run_round


def draw_checked(buffer: Buffer, rows: Rows, batch_size: int) -> Numbers:
    """Require true rows, in batches that later draws leave alone, and return their numbers."""
    total = CHECKED_STACKS if isinstance(rows, AtariSteps) else CHECKED_ROWS
    draw = buffer.sampler(batch_size)
    batches = [draw() for _ in range(max(2, total // batch_size))]
    numbers = [rows.check(buffer.columns(batch), batch_size) for batch in batches]
    if len({drawn.tobytes() for drawn in numbers}) == 1:
        raise Corrupt("every batch has the same rows")
    return np.concatenate(numbers)


def check_draws(buffer: Buffer, rows: Rows, batch_size: int) -> Numbers:
    """Also require that the rows come from all over the buffer."""
    numbers = draw_checked(buffer, rows, batch_size)
    if len(np.unique(numbers * 10 // rows.capacity)) < 10:
        raise Corrupt("a tenth of the buffer is never drawn")
    return numbers


def check_share(is_new: Any, share: float) -> None:
    """Require that the rows just added are drawn as often as their share of the buffer implies."""
    expected = share * len(is_new)
    if abs(is_new.sum() - expected) > 6 * math.sqrt(expected * (1 - share)) + 6:
        raise Corrupt(f"{is_new.sum()} drawn rows are new, where about {expected:.0f} should be")
