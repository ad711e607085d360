"""Timing a call in the contender's own process."""

from collections.abc import Callable
from itertools import repeat
from time import perf_counter


def seconds_per_call(call: Callable[[], object], seconds: float) -> float:
    """Repeat `call` for about `seconds`, and return its mean time."""
    calls, burst, start = 0, 1, perf_counter()
    while True:
        for _ in repeat(None, burst):
            call()
        calls += burst
        elapsed = perf_counter() - start
        if elapsed >= seconds:
            return elapsed / calls
        # Reading the clock costs as much as the fastest calls, so read it rarely.
        if elapsed < seconds / 20:
            burst *= 2
