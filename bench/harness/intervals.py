"""How far a median can be trusted, with no assumption about the rounds' distribution."""

import math
from collections.abc import Sequence

CONFIDENCE = 0.9

Interval = tuple[float, float]


def interval(values: Sequence[float]) -> Interval:
    """Return the narrowest pair of ranks that holds the true median with `CONFIDENCE`.

    Up to seven values give their whole range. With under five, even that is less sure.
    """
    ordered, count, cut = sorted(values), len(values), 0
    while 2 * sum(math.comb(count, k) for k in range(cut + 2)) / 2**count <= 1 - CONFIDENCE:
        cut += 1
    return ordered[cut], ordered[-1 - cut]
