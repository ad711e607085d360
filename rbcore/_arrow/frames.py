"""A pandas DataFrame as the columns that a buffer takes.

Arrow's own conversion would turn NaN into null, and refuses cells with several axes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aionet._internal import is_tensor
from rbcore._arrow.targets import Targets, null_error
from rbcore._arrow.tensors import as_numpy
from rbcore._errors import SchemaError
from rbcore._rows.excerpts import excerpt
from rbcore._rows.fields import Path, label


def read_frame(frame: Any, targets: Targets) -> dict[str, Any]:
    pairs = list(frame.items())
    for name in frame.index.names:
        if targets.has((name,)) and name not in frame.columns:
            pairs.append((name, frame.index.get_level_values(name)))
    columns = {}
    for name, series in pairs:
        if not isinstance(name, str):
            raise SchemaError(f"a column is called {excerpt(repr(name))}. Name it with a string.")
        if name in columns:
            raise SchemaError(f"{label((name,))} has several columns. Keep one of them.")
        columns[name] = _column((name,), series, targets)
    return columns


def _column(path: Path, series: Any, targets: Targets) -> Any:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufc":
        return series.to_numpy()
    if (nulls := np.asarray(series.isna())).any():
        raise null_error(path, int(nulls.argmax()))
    if series.dtype == object:
        return _cells(path, series.tolist(), targets)
    return _through_arrow(path, series.array, targets)


def _cells(path: Path, cells: Sequence[Any], targets: Targets) -> Any:
    if not cells or all(isinstance(cell, str | bytes) for cell in cells):
        return cells
    if all(isinstance(cell, Mapping) for cell in cells):
        keys = dict.fromkeys(key for cell in cells for key in cell)
        parts = {
            key: _cells((*path, str(key)), [c.get(key) for c in cells], targets) for key in keys
        }
        field = targets.field(path)
        if not (field and field.dtype.kind == "c"):
            return parts
    cells = [as_numpy(cell) if is_tensor(cell) else cell for cell in cells]
    if all(type(cell) is np.ndarray and cell.ndim and cell.dtype != object for cell in cells):
        forms = {(cell.dtype, cell.shape[1:]) for cell in cells}
        if len(forms) == 1:
            lengths = np.array([len(cell) for cell in cells], np.int64)
            return targets.rows(path, np.concatenate(cells), lengths, None)
        # Arrow then finds a type for them all, or says which lists differ.
        cells = [cell.tolist() for cell in cells]
    return _through_arrow(path, cells, targets)


def _through_arrow(path: Path, values: Any, targets: Targets) -> Any:
    from rbcore._arrow.library import pa
    from rbcore._arrow.reading import ColumnReader

    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise SchemaError(
            f"{label(path)} cannot be read as one column: {excerpt(error, 400)}. "
            "Give all its cells one type."
        ) from None
    return ColumnReader(targets).column(path, array)
