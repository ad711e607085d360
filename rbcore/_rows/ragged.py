"""A column whose rows differ in length."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Ragged:
    """Rows of different lengths, one after another in one array.

    `ragged[i]` is a view of row `i`, and raises `IndexError` if there is no such row.

    Args:
        values: the elements of all rows, along the first axis: an array or a tensor.
        offsets: where each row starts in `values`, and then where the last one ends. They are
            int64, start at 0 and never fall. A buffer checks that as it takes them.

    Example::

        from rbcore import Ragged

        tokens = Ragged([5, 6, 7, 8], offsets=[0, 3, 4])
        assert tokens[1].tolist() == [8]
        assert tokens.padded(-1).tolist() == [[5, 6, 7], [8, -1, -1]]
    """

    __slots__ = ("offsets", "values")

    def __init__(self, values: Any, offsets: Any) -> None:
        self.values = values if hasattr(values, "shape") else np.asarray(values)
        self.offsets = offsets if hasattr(offsets, "shape") else np.asarray(offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        """Return a view of one row; for a slice of rows, a `Ragged`."""
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step != 1:
                raise ValueError("a slice of a Ragged has no step. Take the rows one by one.")
            offsets = self.offsets[start : max(start, stop) + 1]
            return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])
        row = range(len(self))[operator.index(index)]
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Ragged: {len(self)} rows, with {len(self.values)} of {self.values.dtype} in all>"

    @property
    def lengths(self) -> Any:
        """The length of each row."""
        return self.offsets[1:] - self.offsets[:-1]

    def padded(self, fill: Any = 0) -> Any:
        """Return the rows as one array or tensor, as wide as the longest.

        Args:
            fill: the value after each shorter row's end. NumPy or torch casts it to the rows'
                dtype, and raises its own error if it cannot.
        """
        values, lengths = self.values, self.lengths
        width = int(lengths.max()) if len(self) else 0
        shape = (len(self), width, *values.shape[1:])
        if isinstance(values, np.ndarray):
            result: Any = np.full(shape, fill, values.dtype)
            result[np.arange(width) < lengths[:, None]] = values
        else:
            result = values.new_full(shape, fill)
            result[lengths.new_tensor(np.arange(width)) < lengths[:, None]] = values
        return result


def offsets_of(lengths: Any) -> NDArray[np.int64]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
