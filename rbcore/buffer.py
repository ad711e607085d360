"""DI-engine's buffer interface: records, the base class, and the route through middleware."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Self, TypeVar

__all__ = ["Buffer", "BufferedData", "apply_middleware"]

Result = TypeVar("Result")


@dataclass
class BufferedData:
    """One record: the pushed object, its id, and a dict of facts about it."""

    data: Any
    index: str
    meta: dict[Any, Any]


def apply_middleware(func_name: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Route a buffer's method through its middleware, as the action `func_name`."""

    def decorate(method: Callable[..., Result]) -> Callable[..., Result]:
        @wraps(method)
        def routed(buffer: "Buffer", /, *args: Any, **kwargs: Any) -> Result:
            with buffer._call_lock:
                chain = partial(method, buffer)
                for layer in reversed(buffer.middleware):
                    chain = partial(layer, func_name, chain)
                return chain(*args, **kwargs)

        return routed

    return decorate


class Buffer(ABC):
    """The base class of buffers that take middleware."""

    def __init__(self, size: int | None = None) -> None:
        self.size = size
        self.middleware: list[Callable[..., Any]] = []

    @property
    def _call_lock(self) -> AbstractContextManager[object]:
        """What is held while a call passes through the middleware."""
        return nullcontext()

    @abstractmethod
    def push(self, data: Any, meta: dict[Any, Any] | None = None) -> BufferedData:
        """Append a record, and return it."""

    @abstractmethod
    def sample(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Return a list of records, or of lists of records."""

    @abstractmethod
    def update(self, index: str, data: Any = None, meta: dict[Any, Any] | None = None) -> bool:
        """Replace a record's data or meta, and return whether the record is there."""

    @abstractmethod
    def delete(self, indices: str | Iterable[str]) -> None:
        """Remove the records with these ids."""

    @abstractmethod
    def count(self) -> int:
        """Return the number of records."""

    @abstractmethod
    def clear(self) -> None:
        """Remove every record."""

    @abstractmethod
    def get(self, idx: int) -> BufferedData:
        """Return the record at a position, counted from the oldest."""

    def batch_update(
        self,
        indices: list[str],
        datas: list[Any] | None = None,
        metas: list[dict[Any, Any] | None] | None = None,
    ) -> None:
        """Update several records, in subclasses that provide it."""
        raise NotImplementedError(
            f"{type(self).__name__} has no batch_update. Call update for each record."
        )

    def use(self, func: Callable[..., Any]) -> Self:
        """Add a middleware inside those already added, and return the buffer.

        It is called as `func(action, chain, *args, **kwargs)`, and calls `chain` to go on.
        """
        if not callable(func):
            raise TypeError(f"A middleware must be callable, and {func!r} is not.")
        self.middleware.append(func)
        return self

    def view(self) -> Self:
        """Return a second buffer over the same records, without middleware."""
        return copy.copy(self)

    def __copy__(self) -> Self:
        raise NotImplementedError(f"{type(self).__name__} needs a __copy__ method to have views.")

    def __len__(self) -> int:
        return self.count()

    def __getitem__(self, idx: int) -> BufferedData:
        return self.get(idx)
