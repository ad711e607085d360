"""What `sample` returns: a list of records, or of lists of them."""

from collections.abc import Iterator
from typing import Any

from rbcore._objects.fast_copy import fastcopy
from rbcore.buffer import BufferedData


def is_nested(result: list[Any] | None) -> bool:
    """An inner middleware that cancels the call may have returned None."""
    return bool(result and isinstance(result[0], list))


def records_in(result: list[Any] | None) -> Iterator[BufferedData]:
    """Yield each appearance of a record, and no blank padding."""
    for item in result or ():
        if isinstance(item, list):
            yield from records_in(item)
        elif item.index is not None:
            yield item


def copy_repeats(result: list[Any]) -> list[Any]:
    """Replace every appearance of a record, after its first, with a copy."""
    seen: set[int] = set()
    for records in result if is_nested(result) else [result]:
        for place, identity in enumerate(map(id, records)):
            if identity in seen:
                records[place] = fastcopy.copy(records[place])
            seen.add(identity)
    return result
