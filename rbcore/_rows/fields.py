"""Schemas as plain data: parsing, inferring and exporting them."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rbcore._errors import SchemaError
from rbcore._rows.excerpts import excerpt

Path = tuple[str, ...]

MAX_AXES = 30
_MAX_DEPTH = 32


class Field(NamedTuple):
    """One column: where it lies in a nested row, and what one row of it holds."""

    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def label(path: Path) -> str:
    return f"field {excerpt('.'.join(path))!r}" if path else "a row"


def parse_fields(schema: object) -> list[Field]:
    return [_parse_field(path, entry) for path, entry in _leaves(schema)]


def export_schema(fields: Sequence[Field]) -> dict[str, Any]:
    schema: dict[str, Any] = {}
    for field in fields:
        parent = schema
        for key in field.path[:-1]:
            parent = parent.setdefault(key, {})
        parent[field.path[-1]] = (field.dtype.name, field.shape)
    return schema


def infer_fields(data: object, columns: bool, skipped: Sequence[str]) -> list[Field]:
    """Return the fields of one row, or of a batch of columns."""
    leaves = [(path, value) for path, value in _leaves(data) if path[0] not in skipped]
    return [_infer_field(path, value, columns) for path, value in leaves]


def not_columns(given: object) -> SchemaError:
    return SchemaError(
        "expected a dict of columns, such as {'x': [1, 2]} for two rows, not "
        f"{type(given).__name__}. Stack the rows' values field by field, or add() each row. "
        "Nothing was changed."
    )


def as_array(path: Path, value: object) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SchemaError(
            f"{label(path)} is not an array of numbers: {excerpt(error, 400)}"
        ) from None


def natural_dtype(value: object, array: NDArray[Any]) -> np.dtype[Any]:
    """Return the dtype of a column for `value`: its own, but float32 for Python's floats."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if array.dtype == np.float64 and type(value) in (float, int, bool):
        return np.dtype(np.float32)
    return array.dtype


def is_storable(dtype: np.dtype[Any]) -> bool:
    # Long doubles differ between machines, and have padding bytes.
    return dtype.kind in "biufc" and dtype.char not in "gG"


def _leaves(node: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not isinstance(node, Mapping):
        raise SchemaError(f"expected a dict of fields, not {type(node).__name__}.")
    if not node:
        raise SchemaError(f"{label(path)} is an empty dict. Give it at least one field.")
    if len(path) == _MAX_DEPTH:
        raise SchemaError(f"{label(path[:1])} nests more than {_MAX_DEPTH} dicts. Flatten it.")
    for key, value in node.items():
        if not isinstance(key, str):
            raise SchemaError(
                f"field names must be strings, but {label(path)} has {excerpt(repr(key))}."
            )
        if isinstance(value, Mapping):
            yield from _leaves(value, (*path, str.__str__(key)))
        else:
            yield (*path, str.__str__(key)), value


def _parse_field(path: Path, entry: Any) -> Field:
    try:
        name, shape = entry if isinstance(entry, list | tuple) else (entry, ())
        if name is None:
            raise TypeError  # NumPy would read it as float64
        dtype = np.dtype(name)
        shape = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except (TypeError, ValueError, SyntaxError):
        raise SchemaError(
            f"the schema gives {excerpt(repr(entry))} for {label(path)}. "
            "Give a dtype, or a dtype and a shape, such as ('float32', (4,))."
        ) from None
    return _checked_field(path, dtype.base, shape + dtype.shape)


def _infer_field(path: Path, value: object, columns: bool) -> Field:
    array = as_array(path, value)
    if columns and array.ndim == 0:
        raise SchemaError(f"{label(path)} is one value, but a column has one for each row.")
    return _checked_field(path, natural_dtype(value, array), array.shape[columns:])


def _checked_field(path: Path, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Field:
    if not is_storable(dtype):
        raise SchemaError(
            f"{label(path)} has dtype {excerpt(dtype)}, but columns hold only bools and numbers "
            "of up to 64 bits. Encode it as numbers."
        )
    if len(shape) > MAX_AXES or any(size < 0 for size in shape):
        raise SchemaError(
            f"{label(path)} has shape {excerpt(shape)}. "
            f"Give at most {MAX_AXES} axes, none negative."
        )
    return Field(path, np.dtype(dtype.name), shape)


def is_key(field: Field) -> bool:
    """Whether rows can be grouped by a field: it has one integer for each."""
    return field.dtype.kind in "iu" and set(field.shape) <= {1}
