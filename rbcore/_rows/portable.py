"""Columns as plain arrays, for the wire and the journal. The replay protocol gives the form.

A column that is no plain array becomes a dict with the key 0, which no field can have.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rbcore._rows.fields import as_dtype
from rbcore._rows.ragged import Ragged, offsets_of


def to_portable(column: Any) -> Any:
    if isinstance(column, dict):
        return column if 0 in column else {key: to_portable(part) for key, part in column.items()}
    if isinstance(column, Ragged):
        return {0: "ragged", 1: to_portable(column.values), 2: column.offsets}
    if isinstance(column, list):
        kind = "str" if column and isinstance(column[0], str) else "bytes"
        parts = [text.encode() for text in column] if kind == "str" else column
        offsets = offsets_of(np.fromiter(map(len, parts), np.int64, len(parts)))
        return {0: kind, 1: np.frombuffer(b"".join(parts), np.uint8), 2: offsets}
    return {0: "bfloat16", 1: column.view(np.uint16)} if column.dtype.kind == "V" else column


def from_portable(column: Any) -> Any:
    """Undo `to_portable`. Any other column is returned as it is."""
    if type(column) is not dict:
        return column
    if (kind := column.get(0)) is None:
        for part in column.values():
            if type(part) is dict:
                return {key: from_portable(part) for key, part in column.items()}
        return column
    if kind == "bfloat16":
        return np.asarray(column[1]).view(as_dtype(kind))
    rows = Ragged(from_portable(column[1]), column[2])
    if kind == "ragged":
        return rows
    data, edges = rows.values.tobytes(), rows.offsets.tolist()
    parts = [data[start:stop] for start, stop in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    return [part.decode() for part in parts] if kind == "str" else parts


def joined(*columns: Any) -> Any:
    """Return the rows of several columns of one field, or dicts of columns, as one."""
    first = columns[0]
    if isinstance(first, Mapping):
        return {key: joined(*(each[key] for each in columns)) for key in first}
    if isinstance(first, Ragged):
        lengths = np.concatenate([each.lengths for each in columns])
        return Ragged(np.concatenate([each.values for each in columns]), offsets_of(lengths))
    if isinstance(first, list):
        return [row for each in columns for row in each]
    return np.concatenate(columns)


def part_of(column: Any, rows: slice) -> Any:
    """Return a copy of some rows of a column, or of a dict of columns."""
    if isinstance(column, Mapping):
        return {key: part_of(each, rows) for key, each in column.items()}
    return joined(column[rows])


def picked(column: Any, rows: Any) -> Any:
    """Return these rows of a column, or of a dict of columns."""
    if isinstance(column, Mapping):
        return {key: picked(each, rows) for key, each in column.items()}
    if isinstance(column, Ragged):
        values = np.concatenate([column.values[:0], *(column[row] for row in rows)])
        return Ragged(values, offsets_of(column.lengths[rows]))
    return column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]


def outline(column: Any) -> Any:
    """Return what columns must have in common to be joined without a cast."""
    if isinstance(column, Mapping):
        return {key: outline(each) for key, each in column.items()}
    column = column.values if isinstance(column, Ragged) else column
    return "text" if isinstance(column, list) else (column.dtype, column.shape[1:])
