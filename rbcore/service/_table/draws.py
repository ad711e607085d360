"""Requests for rows, windows and groups. Those that no wait would satisfy are refused."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from aionet._internal import Signal
from rbcore import Batch, ReplayBuffer
from rbcore._buffer import ArrayBuffer
from rbcore.service._checks import check_amount, check_count
from rbcore.service._table.feed import LOCAL_NAME

_T = TypeVar("_T")
Key = str | tuple[str, ...]


@dataclass(eq=False, slots=True)
class Draw(Generic[_T]):
    """What a request costs the limiter, and how to get it from the buffer."""

    what: str
    rows: int  # what the limiter must allow first
    least: int  # the fewest rows that it can turn out to have
    probe: Callable[[], bool]
    take: Callable[[], _T]
    count: Callable[[_T], int]
    client: str = LOCAL_NAME
    turn: Signal = field(default_factory=Signal)

    def possible(self) -> bool:
        try:
            return self.probe()
        except (ValueError, TypeError, MemoryError):
            return True  # `take` then raises it in the sampler, and not in some writer


def plan_rows(buffer: ArrayBuffer, batch_size: int, beta: float, replace: bool) -> Draw[Batch]:
    rows = check_count("batch_size", batch_size)
    beta = check_amount("beta", beta)
    _check_capacity(buffer, f"a batch of {rows} rows", rows, 1 if replace else rows)
    return Draw(
        f"a batch of {rows}",
        rows,
        rows,
        lambda: buffer._can_sample(rows, replace),
        lambda: buffer.sample(rows, beta=beta, replace=replace),
        lambda _: rows,
    )


def plan_windows(
    buffer: ArrayBuffer,
    batch_size: int,
    length: int,
    by: Key,
    pad: bool,
    beta: float,
    replace: bool,
) -> Draw[Batch]:
    _check_groups(buffer, by)
    count = check_count("batch_size", batch_size)
    length = check_count("length", length)
    beta = check_amount("beta", beta)
    what = f"{count} windows of {length} by {by!r}"
    shortest = 1 if pad else length
    _check_capacity(buffer, what, count * shortest, shortest + (0 if replace else count - 1))
    return Draw(
        what,
        count * length,
        count * shortest,
        lambda: buffer._can_sample_windows(count, length, by, pad, replace),
        lambda: buffer.sample_windows(
            count, length=length, by=by, pad=pad, beta=beta, replace=replace
        ),
        lambda batch: int(np.count_nonzero(batch.ids >= 0)),
    )


def plan_groups(
    buffer: ArrayBuffer, count: int, by: Key, beta: float, replace: bool
) -> Draw[list[Batch]]:
    _check_groups(buffer, by)
    count = check_count("count", count)
    beta = check_amount("beta", beta)
    what = f"{count} groups by {by!r}"
    _check_capacity(buffer, what, count, 1 if replace else count)
    return Draw(
        what,
        count,
        count,
        lambda: buffer._can_sample_groups(count, by, replace),
        lambda: buffer.sample_groups(count, by=by, beta=beta, replace=replace),
        lambda groups: sum(len(group.ids) for group in groups),
    )


def _check_groups(buffer: ArrayBuffer, by: Any) -> None:
    if not isinstance(buffer, ReplayBuffer):
        buffer._can_sample_groups(1, by, True)  # raises its TypeError, and takes no lock
    keys = by if isinstance(by, tuple | list) else [by]
    if not keys or not all(isinstance(key, str) for key in keys):
        raise TypeError(
            f"by must be a field's name, or a tuple of keys for a nested one, not {by!r:.100}."
        )


def _check_capacity(buffer: ArrayBuffer, what: str, uses: int, distinct: int) -> None:
    if distinct > buffer.capacity:
        cause = f"that takes {distinct} different rows, given its length or replace=False"
    elif buffer.max_uses is not None and uses > buffer.max_uses * buffer.capacity:
        cause = f"it has max_uses={buffer.max_uses}"
    else:
        return
    raise ValueError(
        f"a buffer of capacity {buffer.capacity} can never give {what}: {cause}. "
        "Draw smaller batches, or use a larger buffer."
    )
