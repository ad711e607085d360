"""How many rows a batch has, for `Mean` and for accumulation."""

from collections.abc import Iterator, Mapping
from typing import Any

from training._metrics.base import Outputs


def count_rows(batch: Any, outputs: Outputs) -> float:
    if (rows := outputs.get("rows")) is not None:
        return float(rows)
    if (known := _known_rows(batch)) is not None:
        return float(known)
    return float(next(_lengths(batch), 0) or next(_lengths(outputs), 1))


def doubt_about_rows(batch: Any, outputs: Outputs) -> str | None:
    """Say why `count_rows` is a guess, if it is one."""
    if outputs.get("rows") is not None or _known_rows(batch) is not None:
        return None
    lengths = set(_lengths(batch))
    if len(lengths) > 1:
        return f"a batch's arrays differ in length ({min(lengths)} and {max(lengths)})"
    stated = getattr(batch, "rows", None)
    if lengths or (type(stated) is int and stated == count_rows(batch, outputs)):
        return None
    return "a batch has no array to count by"


def _known_rows(batch: Any) -> int | None:
    """Return the count that a replay batch states, if its fields are not all arrays."""
    return batch._row_count if hasattr(type(batch), "_row_count") else None


def _lengths(value: Any) -> Iterator[int]:
    """Give the length of each array within `value` that is not empty."""
    if shape := getattr(value, "shape", None):
        if shape[0]:
            yield int(shape[0])
    elif isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _lengths(part)
