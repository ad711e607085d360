"""What a buffer hands out."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbcore._arrow.tensors import as_tensors

# Keys that other libraries' batches have.
_ATTRIBUTES = {"ids": "ids", "indexes": "ids", "indices": "ids", "weights": "weights"}
_ENDINGS = {"done", "dones", "terminated", "truncated", "discounts"}


class Batch(Mapping[str, Any]):
    """Rows from a buffer: a mapping from each field to a C-contiguous array that the caller owns.

    A nested field is a dict of such arrays. One whose length varies is a `Ragged`, and `str` and
    `bytes` are lists. As for any mapping, `len` counts the fields, and a missing one raises
    `KeyError`. Buffers make batches for you. Each argument but `columns` is an attribute too.

    Args:
        columns: the fields, by name.
        ids: each row's id, for `update_priorities`, `get`, `update` and `delete`.
        weights: each row's importance weight; all 1 unless rows were drawn by priority.
            Windows have one weight each.
        mask: for windows, true where there is a row and false in the padding. Otherwise None.
        streams: for steps from `scan`, the stream of each. Otherwise None.
    """

    __slots__ = ("_columns", "ids", "mask", "streams", "weights")

    def __init__(
        self,
        columns: Mapping[str, Any],
        ids: NDArray[np.int64],
        weights: NDArray[np.float32],
        mask: NDArray[np.bool_] | None = None,
        *,
        streams: NDArray[np.int64] | None = None,
    ) -> None:
        self._columns = columns
        self.ids = ids
        self.weights = weights
        self.mask = mask
        self.streams = streams

    def __getitem__(self, field: str) -> Any:
        try:
            return self._columns[field]
        except KeyError:
            raise KeyError(self._missing(field)) from None

    def __contains__(self, field: object) -> bool:
        return field in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        unit = "rows" if self.mask is None else "windows"
        return f"<Batch of {len(self.ids)} {unit}: {', '.join(self._columns)}>"

    def to_torch(self, device: Any = None) -> "Batch":
        """Return a batch whose fields, `weights` and `mask` are tensors.

        A `Ragged` becomes a `Ragged` of tensors, and lists stay. So do `ids` and `streams`, which
        go back to a buffer.

        Args:
            device: where to put the tensors. On the CPU, they share this batch's memory.

        Raises:
            RuntimeError: torch does not know `device`, or it has no room.
        """
        columns, weights, mask = (
            as_tensors(part, device) for part in (self._columns, self.weights, self.mask)
        )
        return Batch(columns, self.ids, weights, mask, streams=self.streams)

    def to_arrow(self) -> Any:
        """Return the fields as a `pyarrow.Table`, which may share this batch's memory.

        It has no `ids`, `weights`, `mask` or `streams`. Windows lie one after another, with their
        padding, in the order of `mask.ravel()`.

        Raises:
            ImportError: the `arrow` extra is not installed.
        """
        from rbcore._arrow.writing import to_table

        return to_table(self._columns, 1 if self.mask is None else 2)

    def _missing(self, field: str) -> str:
        message = f"the batch has no field {field!r}, only {list(self._columns)}."
        if field in _ATTRIBUTES:
            return f"{message} Use batch.{_ATTRIBUTES[field]}."
        if field in _ENDINGS and "discount" in self._columns:
            return f"{message} The target is reward + discount * value(next_obs)."
        return message
