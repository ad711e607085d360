"""Columns as tensors and back. torch loads only once a tensor is asked for."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aionet._internal import from_numpy, is_tensor, to_numpy
from rbcore._errors import SchemaError
from rbcore._rows.fields import Path, label
from rbcore._rows.ragged import Ragged


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def as_tensors(column: Any, device: Any) -> Any:
    """Return a column, or a dict of them, as tensors. On the CPU they share its memory."""
    if isinstance(column, Mapping):
        return {name: as_tensors(part, device) for name, part in column.items()}
    if isinstance(column, Ragged):
        return Ragged(as_tensors(column.values, device), as_tensors(column.offsets, device))
    if isinstance(column, np.ndarray):
        array = column if column.flags.writeable else column.copy()
        if array.dtype.name == "bfloat16":
            column = from_numpy(array.view(np.int16), "bfloat16")
        else:
            column = from_numpy(array, "")
    return column.to(device) if device is not None and is_tensor(column) else column


def as_numpy(value: Any) -> NDArray[Any]:
    """Return an array or a dense tensor as an array."""
    if not is_tensor(value):
        return np.asarray(value)
    array, name = to_numpy(value.cpu())
    if name == "bfloat16":
        return array.view(bfloat16())
    return to_numpy(value.cpu().float())[0] if name else array


def read_tensordict(data: Any, path: Path = ()) -> Any:
    """Return a TensorDict, or one of its entries, as dicts of arrays, `Ragged`s and lists."""
    library = sys.modules["tensordict"]
    if isinstance(data, library.NonTensorData | library.NonTensorStack):
        return data.tolist()
    if library.is_tensorclass(data):
        data = data.to_tensordict(retain_none=False)
    if isinstance(data, library.LazyStackedTensorDict):
        # Its own keys are only those that all its rows have.
        found = {key for row in data.tensordicts for key in list(row.keys())}
        if partial := sorted(found - set(data.keys())):
            raise SchemaError(f"only some rows have {label((*path, partial[0]))}. Give it to all.")
    if library.is_tensor_collection(data):
        keys = data.keys()
        return {key: read_tensordict(_entry(data, key), (*path, key)) for key in keys}
    try:
        if isinstance(data, list):
            return _ragged(path, data)
        return _ragged(path, data.unbind()) if data.is_nested else as_numpy(data)
    except (TypeError, NotImplementedError) as error:
        raise SchemaError(f"{label(path)} cannot be stored: {error}.") from None


def _entry(data: Any, key: str) -> Any:
    try:
        return data.get(key)
    except RuntimeError:  # a lazy stack, whose rows differ in shape
        return data.get(key, as_list=True)


def _ragged(path: Path, rows: Any) -> Ragged:
    if len({(row.ndim, row.shape[1:]) for row in rows}) > 1:
        raise SchemaError(f"{label(path)} varies after its first axis. Only that one may vary.")
    arrays = [as_numpy(row) for row in rows]
    return Ragged(np.concatenate(arrays), np.cumsum([0, *map(len, arrays)]))
