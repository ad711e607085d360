"""A batch's columns as an Arrow table."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbcore._arrow.library import DTYPE_KEY, STREAM_COLUMN, STREAM_KEY, pa
from rbcore._arrow.tensors import as_numpy
from rbcore._rows.ragged import Ragged


def to_table(columns: Mapping[str, Any], row_axes: int = 1) -> Any:
    """The first `row_axes` axes of an array count its rows. The table may share its memory."""
    fields, arrays = _children(columns, row_axes)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def with_streams(table: Any, streams: NDArray[np.int64]) -> Any:
    name = STREAM_COLUMN
    while name in table.column_names:
        name = f"_{name}"
    field = pa.field(name, pa.int64(), metadata={STREAM_KEY: b"1"})
    return table.append_column(field, pa.array(streams, pa.int64()))


def _children(columns: Mapping[str, Any], row_axes: int) -> tuple[list[Any], list[Any]]:
    fields, arrays = [], []
    for name, column in columns.items():
        array, dtype = _column(column, row_axes)
        is_disguised = dtype == "bfloat16" or dtype.startswith("complex")
        metadata = {DTYPE_KEY: dtype} if is_disguised else None
        fields.append(pa.field(name, array.type, metadata=metadata))
        arrays.append(array)
    return fields, arrays


def _column(column: Any, row_axes: int) -> tuple[Any, str]:
    """Return an Arrow array, and the dtype of the numbers in it, if it is one field of them."""
    if isinstance(column, pa.Array):
        return column, ""
    if isinstance(column, Mapping):
        fields, arrays = _children(column, row_axes)
        return pa.StructArray.from_arrays(arrays, fields=fields), ""
    if isinstance(column, list):
        is_binary = bool(column) and isinstance(column[0], bytes)
        return pa.array(column, pa.large_binary() if is_binary else pa.large_string()), ""
    if isinstance(column, Ragged):
        values, offsets = as_numpy(column.values), as_numpy(column.offsets).astype(np.int64)
        return pa.LargeListArray.from_arrays(offsets, _nested(values, 1)), values.dtype.name
    array = as_numpy(column)
    return _nested(array, row_axes), array.dtype.name


def _nested(array: NDArray[Any], row_axes: int) -> Any:
    """Make a list of fixed size of each axis after the rows'."""
    result = _numbers(np.ascontiguousarray(array).reshape(-1))
    for axis in reversed(range(row_axes, array.ndim)):
        if array.shape[axis]:
            result = pa.FixedSizeListArray.from_arrays(result, array.shape[axis])
        else:  # Parquet cannot read back a list whose fixed size is 0
            offsets = np.zeros(math.prod(array.shape[:axis]) + 1, np.int64)
            result = pa.LargeListArray.from_arrays(offsets, result)
    return result


def _numbers(flat: NDArray[Any]) -> Any:
    if flat.dtype.kind == "c":
        parts = [_numbers(np.ascontiguousarray(part)) for part in (flat.real, flat.imag)]
        return pa.StructArray.from_arrays(parts, names=["real", "imag"])
    return pa.array(flat.astype(np.float32) if flat.dtype.name == "bfloat16" else flat)
