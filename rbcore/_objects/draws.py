"""Uniform draws from the global `random` module, their shortages, and their results.

A result is a list of records, or of lists of them.
"""

import logging
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from rbcore._errors import NotEnoughData
from rbcore._objects.fast_copy import fastcopy
from rbcore.buffer import BufferedData

_logger = logging.getLogger("rbcore")


class NothingToDraw(NotEnoughData, IndexError):
    """There is no candidate at all. DI-engine programs catch this as an IndexError."""


def shortage(wanted: int, found: int, what: str) -> NotEnoughData:
    kind = NotEnoughData if found else NothingToDraw
    return kind(f"There are less than {wanted} {what} to sample: {found} qualify. Push more first.")


def refuse_or_warn(wanted: int, found: int, ignore_insufficient: bool) -> None:
    if not ignore_insufficient:
        raise shortage(wanted, found, "records")
    _logger.warning("Sampled nothing: %d records were wanted, and %d qualify.", wanted, found)


def is_enough(population: int, count: int, replace: bool) -> bool:
    return population >= (1 if replace else count)


def draw(population: int, count: int, replace: bool) -> list[int]:
    """Return `count` numbers below `population`, in random order."""
    if replace:
        # One call for all the bits. The remainder's bias is below population / 2**64.
        bits = np.frombuffer(random.randbytes(8 * count), "<u8")
        numbers: list[int] = (bits % population).tolist()
        return numbers
    if 4 * count > population:
        return random.sample(range(population), count)
    distinct: dict[int, None] = {}
    while len(distinct) < count:
        distinct.update(dict.fromkeys(draw(population, count - len(distinct), True)))
    return list(distinct)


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
