"""Make sampled groups or windows equally long."""

import random
from typing import Any

from rbcore._objects.draws import is_nested
from rbcore._objects.fast_copy import fastcopy
from rbcore.buffer import BufferedData
from rbcore.middleware._layer import Chain, Middleware, layer

__all__ = ["padding"]


def padding(policy: str = "random") -> Middleware:
    """Extend each sampled group or window to the length of the longest.

    Args:
        policy: "random" adds copies of the list's own members, and "none" adds records whose
            fields are None.

    Raises:
        ValueError: `policy` is neither.
    """
    if policy not in ("random", "none"):
        raise ValueError(f"policy must be 'random' or 'none', not {policy!r}.")

    def filling(records: list[BufferedData], count: int) -> list[BufferedData]:
        if policy == "random":
            return fastcopy.copy(random.choices(records, k=count))
        blank: Any = None
        return [BufferedData(blank, blank, blank) for _ in range(count)]

    def sample(chain: Chain, *args: Any, **kwargs: Any) -> Any:
        result = chain(*args, **kwargs)
        if not is_nested(result):
            return result
        longest = max(map(len, result))
        return [records + filling(records, longest - len(records)) for records in result]

    return layer(sample=sample)
