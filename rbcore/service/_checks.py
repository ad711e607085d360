"""Argument checks that tables, limiters and clients share."""

import math
import numbers
import operator
from typing import Any


def check_count(what: str, value: Any, *, least: int = 1) -> int:
    """Return `value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}.")
    count = operator.index(value)
    if count < least:
        raise ValueError(f"{what} must be at least {least}, not {count}.")
    return count


def check_amount(what: str, value: object) -> float:
    """Return `value` as a float, if it is finite and not negative."""
    if not isinstance(value, float | numbers.Real):
        raise TypeError(f"{what} must be a number, not {type(value).__name__}.")
    amount = float(value)
    if not 0 <= amount < math.inf:
        raise ValueError(f"{what} must be finite and not negative, not {value}.")
    return amount


def check_name(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"the name of {what} must be a string, not {type(value).__name__}.")
    return str.__str__(value)
