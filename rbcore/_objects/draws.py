"""Uniform draws from the global `random` module, and what happens when there are too few."""

import logging
import random

import numpy as np

from rbcore._errors import NotEnoughData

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
