"""Schemas as plain data: parsing, inferring and exporting them."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rbcore._errors import SchemaError

Path = tuple[str, ...]

MAX_AXES = 30
_MAX_DEPTH = 32
_STEP_SCALARS = {"reward": "float32", "terminated": "bool", "truncated": "bool"}
_STEP_FIELDS = ("obs", "next_obs", *_STEP_SCALARS)
_FOREIGN_NAMES = {
    "rew": "Rename 'rew' to 'reward'.",
    "done": "Replace 'done' with 'terminated' (a true end) and 'truncated' (a time limit).",
}


class Field(NamedTuple):
    """One column: where it lies in a nested row, and what one row of it holds."""

    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def label(path: Path) -> str:
    return f"field {'.'.join(path)!r}" if path else "a row"


def parse_schema(kind: str, schema: object) -> list[Field]:
    """Return the fields of a `schema=`. Those of "steps" include the ones that every step has."""
    fields = [_parse_field(path, entry) for path, entry in _leaves(schema)]
    return _complete_step(fields) if kind == "steps" else fields


def export_schema(fields: Sequence[Field]) -> dict[str, Any]:
    schema: dict[str, Any] = {}
    for field in fields:
        parent = schema
        for key in field.path[:-1]:
            parent = parent.setdefault(key, {})
        parent[field.path[-1]] = (field.dtype.name, field.shape)
    return schema


def infer_schema(kind: str, row: object, *, columns: bool = False) -> dict[str, Any]:
    """Return the schema that fits one row, or a batch of columns."""
    if columns and not isinstance(row, Mapping):
        raise not_columns(row)
    if kind == "steps" and isinstance(row, Mapping):
        _check_first_step(row)
    implied = {"next_obs", *_STEP_SCALARS} if kind == "steps" else set()
    fields = [
        _infer_field(path, value, columns) for path, value in _leaves(row) if path[0] not in implied
    ]
    return export_schema(_complete_step(fields) if kind == "steps" else fields)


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
        raise SchemaError(f"{label(path)} is not an array of numbers: {error}") from None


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
        raise SchemaError(f"field {path[0]!r} nests more than {_MAX_DEPTH} dicts. Flatten it.")
    for key, value in node.items():
        if not isinstance(key, str):
            raise SchemaError(f"field names must be strings, but {label(path)} has {key!r}.")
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
            f"the schema gives {entry!r} for {label(path)}. "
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
            f"{label(path)} has dtype {dtype}, but columns hold only bools and numbers of up to "
            "64 bits. Encode it as numbers."
        )
    if len(shape) > MAX_AXES or any(size < 0 for size in shape):
        raise SchemaError(
            f"{label(path)} has shape {shape}. Give at most {MAX_AXES} axes, none negative."
        )
    return Field(path, np.dtype(dtype.name), shape)


def _check_first_step(step: Mapping[Any, object]) -> None:
    if missing := [name for name in _STEP_FIELDS if name not in step]:
        faults = ", and ".join(f"{label((name,))} is missing" for name in missing)
        advice = "".join(f" {fix}" for name, fix in _FOREIGN_NAMES.items() if name in step)
        raise SchemaError(f"{faults}: every step has {list(_STEP_FIELDS)}.{advice}")


def _complete_step(fields: list[Field]) -> list[Field]:
    names = {field.path[0] for field in fields}
    if "obs" not in names:
        raise SchemaError("field 'obs' is missing: every step has one.")
    if "discount" in names:
        raise SchemaError("field 'discount' is computed by the buffer. Give yours another name.")
    implied = [
        field._replace(path=("next_obs", *field.path[1:]))
        for field in fields
        if field.path[0] == "obs"
    ]
    implied += [Field((name,), np.dtype(dtype), ()) for name, dtype in _STEP_SCALARS.items()]
    for field in fields:
        if field.path[0] == "next_obs" and field not in implied:
            raise SchemaError(f"{label(field.path)} is not like 'obs'. Leave it out of the schema.")
        if field.path[0] in _STEP_SCALARS and (field.shape or len(field.path) > 1):
            raise SchemaError(f"field {field.path[0]!r} must be one value for each step.")
    own = [field for field in fields if field.path[0] not in {"next_obs", *_STEP_SCALARS}]
    return own + implied


def is_implied(kind: str, field: Field) -> bool:
    """Whether a buffer of this kind fixes the field's dtype, whatever the schema says."""
    return kind == "steps" and field.path[0] in _STEP_SCALARS
