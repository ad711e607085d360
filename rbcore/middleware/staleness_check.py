"""Delete records that were collected too many training iterations ago."""

import math
from typing import Any

from rbcore._deque_buffer import DequeBuffer
from rbcore.middleware._layer import Chain, Middleware, layer

__all__ = ["staleness_check"]

_COLLECTED = "train_iter_data_collected"


def staleness_check(buffer_: DequeBuffer, max_staleness: float = math.inf) -> Middleware:
    """Before each sample, write every `meta["staleness"]`, and delete those above the limit.

    `push` needs `meta={"train_iter_data_collected": ...}`, and raises `AssertionError` without it.
    `sample` gains the first argument `train_iter_sample_data`. Staleness is the second less the
    first.

    Args:
        buffer_: the buffer that will use this middleware.
        max_staleness: the most iterations for which a record stays.
    """

    def push(chain: Chain, *args: Any, **kwargs: Any) -> Any:
        if _COLLECTED not in (kwargs.get("meta") or ()):
            raise AssertionError(
                f"staleness_check needs push(data, meta={{{_COLLECTED!r}: iteration}}), "
                "with meta as a keyword. Nothing was changed."
            )
        return chain(*args, **kwargs)

    def sample(chain: Chain, train_iter_sample_data: int, *args: Any, **kwargs: Any) -> Any:
        stale = []
        for record in buffer_.storage:
            if _COLLECTED not in record.meta:
                raise KeyError(
                    f"staleness_check needs {_COLLECTED!r} in the meta of record {record.index}. "
                    "Keep it when you update or import a record."
                )
            record.meta["staleness"] = train_iter_sample_data - record.meta[_COLLECTED]
            if record.meta["staleness"] > max_staleness:
                stale.append(record.index)
        if stale:
            buffer_.delete(stale)
        return chain(*args, **kwargs)

    return layer(push=push, sample=sample)
