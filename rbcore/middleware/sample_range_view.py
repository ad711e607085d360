"""Sample from a fixed range of positions."""

from typing import Any

from rbcore.buffer import Buffer
from rbcore.middleware._layer import Chain, Middleware, layer

__all__ = ["sample_range_view"]


def sample_range_view(
    buffer_: Buffer, start: int | None = None, end: int | None = None
) -> Middleware:
    """Make every `sample` use `sample_range=slice(start, end)`.

    Args:
        buffer_: the buffer that will use this middleware.
        start, end: positions, counted from the oldest. A negative one counts back from the
            capacity.

    Raises:
        AssertionError: neither bound is given.
        ValueError: a bound is negative, and the buffer has no size.
    """
    if start is None and end is None:
        raise AssertionError("sample_range_view needs start, end or both.")
    forced = slice(_from_oldest(start, buffer_), _from_oldest(end, buffer_))

    def sample(chain: Chain, *args: Any, **kwargs: Any) -> Any:
        return chain(*args, **kwargs | {"sample_range": forced})

    return layer(sample=sample)


def _from_oldest(bound: int | None, buffer: Buffer) -> int | None:
    if bound is None or bound >= 0:
        return bound
    if buffer.size is None:
        raise ValueError("A negative bound needs a buffer that has a size.")
    return max(0, buffer.size + bound)
