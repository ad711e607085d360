"""The fields that another library's columns are to fill, which say what its lists become."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbcore._errors import SchemaError
from rbcore._rows.fields import Field, Path, label
from rbcore._rows.ragged import Ragged, offsets_of

_STEP_COLUMNS = {"obs", "next_obs", "reward", "terminated", "truncated"}


class Targets:
    """`fields` is None for a buffer without a schema. `names` are those of the columns."""

    def __init__(self, fields: Sequence[Field] | None, names: Iterable[object]) -> None:
        self.are_known = fields is not None
        self._fields = {field.path: field for field in fields or ()}
        self._are_steps = _STEP_COLUMNS.issubset(names)

    def field(self, path: Path) -> Field | None:
        return self._fields.get(path)

    def has(self, path: Path) -> bool:
        return any(known[: len(path)] == path for known in self._fields)

    def rows(
        self,
        path: Path,
        values: NDArray[Any],
        lengths: NDArray[np.int64],
        size: int | None,
        first_row: int = 0,
    ) -> Any:
        """Cut `values` into an array of rows, or a `Ragged`. `size` is what a type fixes."""
        field = self.field(path)
        if field is not None and field.shape:
            size = field.shape[0]
            if size is not None and (wrong := np.flatnonzero(lengths != size)).size:
                raise SchemaError(
                    f"{label(path)} has a length of {lengths[wrong[0]]} in row "
                    f"{first_row + wrong[0]}, but the buffer stores {field.shape}. To let it vary, "
                    f"give it {(field.dtype.name, (None, *field.shape[1:]))} in the schema."
                )
        elif self._are_steps and path[0] in _STEP_COLUMNS and len(np.unique(lengths)) == 1:
            size = int(lengths[0])  # observations cannot vary, and pandas has no fixed lists
        if size is None:
            return Ragged(values, offsets_of(lengths))
        return values.reshape(len(lengths), size, *values.shape[1:])


def null_error(path: Path, row: int) -> SchemaError:
    return SchemaError(
        f"{label(path)} has a null in row {row}, which a buffer cannot hold. Fill the nulls, or "
        "drop their rows; pandas writes NaN to a file as null. Nothing was changed."
    )
