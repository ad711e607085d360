"""A middleware made of one function for each action that it cares about."""

from collections.abc import Callable
from typing import Any

Chain = Callable[..., Any]
Middleware = Callable[..., Any]


def layer(**handlers: Callable[..., Any]) -> Middleware:
    """Call `handlers[action](chain, ...)`, and pass every other action on."""

    def middleware(action: str, chain: Chain, /, *args: Any, **kwargs: Any) -> Any:
        if action in handlers:
            return handlers[action](chain, *args, **kwargs)
        return chain(*args, **kwargs)

    return middleware
