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
    """One record of a `Buffer`. Making one checks nothing, so it never raises.

    Args:
        data: the object that was pushed.
        index: the record's id.
        meta: a dict of facts about it, such as its episode or priority.
    """

    data: Any
    index: str
    meta: dict[Any, Any]


def apply_middleware(func_name: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Return a decorator that routes a buffer's method through its middleware.

    The method then raises whatever a layer does.

    Args:
        func_name: the action that each layer is told, such as "push".
    """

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
    """The base class of buffers that take middleware, such as `DequeBuffer`.

    Args:
        size: the most records that it holds, or None.

    Raises:
        TypeError: the subclass leaves out an abstract method.
    """

    def __init__(self, size: int | None = None) -> None:
        self.size = size
        self.middleware: list[Callable[..., Any]] = []

    @property
    def _call_lock(self) -> AbstractContextManager[object]:
        """What is held while a call passes through the middleware."""
        return nullcontext()

    @abstractmethod
    def push(self, data: Any, meta: dict[Any, Any] | None = None) -> BufferedData:
        """Append a record, and return it. The subclass decides what it raises.

        Args:
            data: the object to keep.
            meta: a dict of facts about it.
        """

    @abstractmethod
    def sample(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Return a list of records, or of lists of records.

        Args:
            args, kwargs: the subclass decides what it takes, and what it raises.
        """

    @abstractmethod
    def update(self, index: str, data: Any = None, meta: dict[Any, Any] | None = None) -> bool:
        """Replace a record's data or meta. For an unknown id, return False and do not raise.

        Args:
            index: the record's id.
            data, meta: the new values. None keeps the old one.
        """

    @abstractmethod
    def delete(self, indices: str | Iterable[str]) -> None:
        """Remove the records with these ids. The subclass decides what it raises.

        Args:
            indices: one id, or several.
        """

    @abstractmethod
    def count(self) -> int:
        """Return the number of records."""

    @abstractmethod
    def clear(self) -> None:
        """Remove every record."""

    @abstractmethod
    def get(self, idx: int) -> BufferedData:
        """Return the record at a position.

        Args:
            idx: the position, counted from the oldest. A negative one counts from the newest.

        Raises:
            IndexError: there is no such position.
        """

    def batch_update(
        self,
        indices: list[str],
        datas: list[Any] | None = None,
        metas: list[dict[Any, Any] | None] | None = None,
    ) -> None:
        """Update several records, in subclasses that provide it.

        Args:
            indices: the records' ids.
            datas, metas: a new value for each.

        Raises:
            NotImplementedError: the subclass does not provide it, as `DequeBuffer` does not.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no batch_update. Call update for each record."
        )

    def use(self, func: Callable[..., Any]) -> Self:
        """Add a middleware inside those already added, and return the buffer.

        Args:
            func: is called as `func(action, chain, *args, **kwargs)`, and calls `chain` to go on.

        Raises:
            TypeError: `func` cannot be called.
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
