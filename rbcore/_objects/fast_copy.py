"""Copies of records, much faster than `copy.deepcopy`."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from rbcore.buffer import BufferedData

Value = TypeVar("Value")


class FastCopy:
    """Copies dicts, lists, arrays, tensors and records, and shares everything else.

    `dispatch` maps an exact type to the function that copies it.
    """

    def __init__(self) -> None:
        self.dispatch: dict[type, Callable[[Any], Any]] = {
            dict: lambda items: {key: self.copy(value) for key, value in items.items()},
            list: lambda items: [self.copy(value) for value in items],
            np.ndarray: np.copy,
            BufferedData: lambda old: BufferedData(
                self.copy(old.data), old.index, self.copy(old.meta)
            ),
        }

    def copy(self, sth: Value) -> Value:
        """Return a copy that shares no dict, list, array or tensor with the original.

        Args:
            sth: any object. One of a type that is not in `dispatch` is returned as it is.

        Raises:
            RecursionError: a dict or list contains itself.
        """
        copier = self.dispatch.get(type(sth))
        # A program that holds a tensor has imported torch itself.
        if copier is None and type(sth) is getattr(sys.modules.get("torch"), "Tensor", None):
            copier = sys.modules["torch"].clone
        return sth if copier is None else copier(sth)


fastcopy = FastCopy()
