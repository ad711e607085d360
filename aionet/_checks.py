"""The checks of arguments that all three packages share."""

import math
import operator
from numbers import Real
from typing import Any

LARGEST_LIMIT = 1 << 60


def check_count(what: str, value: Any, *, least: int = 1, most: int | None = None) -> int:
    """Return `value` as an int, if it is a whole number from `least` to `most`.

    Whatever can index a list counts, such as a NumPy integer, but not `True` or `False`.
    """
    if type(value) is not int:
        try:
            value = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
        except TypeError:
            raise TypeError(f"{what} must be a whole number, not {value!r:.100}.") from None
    if value < least:
        raise ValueError(f"{what} must be at least {least}, not {value}.")
    if most is not None and value > most:
        raise ValueError(f"{what} must be at most {most:,}, not {value}.")
    return value  # type: ignore[no-any-return]


def check_amount(what: str, value: object) -> float:
    """Return `value` as a float, if it is finite and not negative."""
    if not isinstance(value, float | Real):
        raise TypeError(f"{what} must be a number, not {type(value).__name__}.")
    amount = float(value)
    if not 0 <= amount < math.inf:
        raise ValueError(f"{what} must be finite and not negative, not {value}.")
    return amount


def check_name(what: str, value: object) -> str:
    """Return `value` as a plain string, so that no code of a subclass runs when it is hashed."""
    if not isinstance(value, str):
        raise TypeError(f"the name of {what} must be a string, not {type(value).__name__}.")
    return str.__str__(value)


def check_timeout(timeout: object) -> float | None:
    """Return a call's `timeout=` as a float, or None for no limit."""
    if timeout is None:
        return None
    seconds = check_seconds("timeout", timeout, for_ever="None")
    if not seconds >= 0:
        raise ValueError(
            f"timeout must be 0 or more seconds, or None to wait for ever, not {seconds:g}"
        )
    return None if seconds == math.inf else seconds


def check_seconds(what: str, value: object, *, for_ever: str) -> float:
    # The concrete types come first because they are much quicker to test for.
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(
            f"{what} must be a number of seconds, or {for_ever} to wait for ever, not {value!r}"
        )
    return float(value)
