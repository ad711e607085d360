"""Cut each sampled group down to a fixed size."""

import random
import sys
from typing import Any

from aionet._internal import check_count
from rbcore._objects.draws import shortage
from rbcore.buffer import BufferedData
from rbcore.middleware._layer import Chain, Middleware, layer

__all__ = ["group_sample"]


def group_sample(
    size_in_group: int, ordered_in_group: bool = True, max_use_in_group: bool = True
) -> Middleware:
    """Keep `size_in_group` records of each group that `sample(groupby=...)` returns.

    Args:
        size_in_group: how many records to keep.
        ordered_in_group: keep consecutive records. If false, keep a random subset; `sample` then
            raises `NotEnoughData` for a group that is too small.
        max_use_in_group: start a consecutive run where it fits whole. If false, start anywhere.

    Raises:
        TypeError, ValueError: `size_in_group` is not a whole number of at least 1.
    """
    length = check_count("size_in_group", size_in_group, most=sys.maxsize)

    def cut(group: list[BufferedData]) -> list[BufferedData]:
        if not ordered_in_group:
            if len(group) < length:
                raise shortage(length, len(group), "records in a group")
            return random.sample(group, length)
        start = random.randint(0, max(0, len(group) - (length if max_use_in_group else 1)))
        return group[start : start + length]

    def sample(chain: Chain, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("groupby"):
            raise TypeError("group_sample needs sample(..., groupby=key), as a keyword.")
        groups = chain(*args, **kwargs)
        return groups and [cut(group) for group in groups]

    return layer(sample=sample)
