"""Keep the buffer's objects apart from the caller's."""

from typing import Any

from rbcore._objects.fast_copy import fastcopy
from rbcore.middleware._layer import Chain, Middleware, layer

__all__ = ["clone_object"]


def clone_object() -> Middleware:
    """Copy data on its way in, and sampled records on their way out, with `fastcopy`."""

    def push(chain: Chain, data: Any, *args: Any, **kwargs: Any) -> Any:
        return chain(fastcopy.copy(data), *args, **kwargs)

    def update(chain: Chain, index: str, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        return chain(index, fastcopy.copy(data), *args, **kwargs)

    def sample(chain: Chain, *args: Any, **kwargs: Any) -> Any:
        return fastcopy.copy(chain(*args, **kwargs))

    return layer(push=push, update=update, sample=sample)
