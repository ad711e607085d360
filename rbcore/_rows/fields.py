"""Schemas as plain data: parsing, inferring and exporting them."""

import operator
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aionet._internal import is_tensor, to_numpy
from rbcore._errors import SchemaError
from rbcore._rows.excerpts import excerpt
from rbcore._rows.ragged import Ragged

Path = tuple[str, ...]

MAX_AXES = 30
_MAX_DEPTH = 32
_TEXTS = {"str": str, "bytes": bytes}
_ANY_LENGTH = "any"  # for files such as TOML, which have no None


class Field(NamedTuple):
    """One column: where it lies in a nested row, and what one row of it holds."""

    path: Path
    dtype: np.dtype[Any]
    shape: tuple[Any, ...]  # The first axis is None if its length varies.
    text: str = ""  # "str" or "bytes" if its values are, and then they are stored as bytes

    @property
    def is_variable(self) -> bool:
        return self.shape[:1] == (None,)


def as_dtype(name: Any) -> np.dtype[Any]:
    if str(name).removeprefix("torch.") == "bfloat16":
        import ml_dtypes

        name = ml_dtypes.bfloat16
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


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
        parent[field.path[-1]] = (field.text, ()) if field.text else (field.dtype.name, field.shape)
    return schema


def infer_fields(data: object, columns: bool, skipped: Sequence[str]) -> list[Field]:
    """Return the fields of one row, or of a batch of columns."""
    leaves = [(path, value) for path, value in _leaves(data) if path[0] not in skipped]
    fields = [_infer_field(path, value, columns) for path, value in leaves]
    rounded = [
        f.path for f, (_, value) in zip(fields, leaves, strict=True) if _loses_units(f, value)
    ]
    if rounded:
        wider = [f._replace(dtype=np.dtype(np.float64)) if f.path in rounded else f for f in fields]
        warnings.warn(
            f"{label(rounded[0])} is stored as float32, which rounds numbers this large by more "
            f"than 1. To keep them, pass schema={excerpt(export_schema(wider), 1000)}",
            stacklevel=2,
        )
    return fields


def _loses_units(field: Field, value: Any) -> bool:
    if field.dtype != np.float32 or not isinstance(value, float | list | tuple):
        return False
    exact = np.asarray(value, np.float64)
    with np.errstate(over="ignore"):
        stored = exact.astype(np.float32)
    return bool(((abs(exact) > 2**24) & (stored != exact) & np.isfinite(stored)).any())


def not_columns(given: object) -> SchemaError:
    return SchemaError(
        "expected a dict of columns, such as {'x': [1, 2]} for two rows, not "
        f"{type(given).__name__}. Stack the rows' values field by field, or add() each row. "
        "Nothing was changed."
    )


def as_array(path: Path, value: object) -> NDArray[Any]:
    if (masked := sys.modules.get("numpy.ma")) and _has_masked(masked, value):
        raise SchemaError(
            f"{label(path)} has masked elements, which a column cannot hold. Use .filled(value), "
            "and store the mask as a field of its own. Nothing was changed."
        )
    try:
        if is_tensor(value) and str(value.dtype) == "torch.bfloat16":
            return to_numpy(value)[0].view(as_dtype("bfloat16"))
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        fix = ""
        if "inhomogeneous" in str(error):
            fix = " If its length varies, give it a shape such as (None,) in schema=."
        raise SchemaError(
            f"{label(path)} is not an array of numbers: {excerpt(error, 400)}{fix}"
        ) from None


def _has_masked(masked: Any, value: object) -> bool:
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))
        is_flat = not any(issubclass(kind, list | tuple | masked.MaskedArray) for kind in kinds)
        return not is_flat and any(_has_masked(masked, each) for each in value)
    return isinstance(value, masked.MaskedArray) and bool(masked.is_masked(value))


def natural_dtype(value: object, array: NDArray[Any]) -> np.dtype[Any]:
    """Return the dtype of a column for `value`: its own, but float32 for Python's floats."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if array.dtype == np.float64 and type(value) in (float, int, bool):
        return np.dtype(np.float32)
    return array.dtype


def is_storable(dtype: np.dtype[Any]) -> bool:
    # Long doubles differ between machines, and have padding bytes.
    return (dtype.kind in "biufc" and dtype.char not in "gG") or dtype.name == "bfloat16"


def _leaves(node: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not isinstance(node, Mapping):
        raise SchemaError(f"expected a dict of fields, not {type(node).__name__}.")
    if not (items := list(node.items())):
        raise SchemaError(f"{label(path)} is an empty dict. Give it at least one field.")
    if len(path) == _MAX_DEPTH:
        raise SchemaError(f"{label(path[:1])} nests more than {_MAX_DEPTH} dicts. Flatten it.")
    for key, value in items:
        if not isinstance(key, str):
            raise SchemaError(
                f"field names must be strings, but {label(path)} has {excerpt(repr(key))}."
            )
        if isinstance(value, Mapping):
            yield from _leaves(value, (*path, str.__str__(key)))
        else:
            yield (*path, str.__str__(key)), value


def _parse_field(path: Path, entry: Any) -> Field:
    if (gymnasium := sys.modules.get("gymnasium")) and isinstance(entry, gymnasium.Space):
        entry = _entry_of_space(path, entry, gymnasium.spaces)
    try:
        name, shape = entry if isinstance(entry, list | tuple) else (entry, ())
        if name is None:
            raise TypeError  # NumPy would read it as float64
        shape = tuple(shape) if np.iterable(shape) and not isinstance(shape, str) else (shape,)
        for text, kind in _TEXTS.items():
            if (name is kind or (isinstance(name, str) and name == text)) and not shape:
                return _text_field(path, text)
        dtype = as_dtype(name)
        shape = tuple(None if n in (None, _ANY_LENGTH) else operator.index(n) for n in shape)
    except (TypeError, ValueError, SyntaxError):
        raise SchemaError(
            f"the schema gives {excerpt(repr(entry))} for {label(path)}. "
            "Give a dtype such as 'int64', 'str' for text, or a dtype and a shape, such as "
            "['float32', [4]]."
        ) from None
    return _checked_field(path, dtype.base, shape + dtype.shape)


def _entry_of_space(path: Path, space: Any, spaces: Any) -> Any:
    if isinstance(space, spaces.Text):
        return str
    if isinstance(space, spaces.Sequence) and space.feature_space.shape is not None:
        return space.feature_space.dtype, (None, *space.feature_space.shape)
    if space.shape is None or space.dtype is None:
        raise SchemaError(
            f"the schema gives a {type(space).__name__} space for {label(path)}, which is no "
            "single array. Use a Dict space, or give each part a field of its own."
        )
    return space.dtype, space.shape


def _text_field(path: Path, text: str) -> Field:
    return Field(path, np.dtype(np.uint8), (None,), text)


def _infer_field(path: Path, value: object, columns: bool) -> Field:
    first = value
    if columns:
        is_column = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
        first = next(iter(value), None) if is_column else None  # type: ignore[call-overload]
    for text, kind in _TEXTS.items():
        if isinstance(first, kind):
            return _text_field(path, text)
    if columns and isinstance(value, Ragged):
        values = as_array(path, value.values)
        return _checked_field(path, values.dtype, (None, *values.shape[1:]))
    array = as_array(path, value)
    if columns and array.ndim == 0:
        raise SchemaError(f"{label(path)} is one value, but a column has one for each row.")
    return _checked_field(path, natural_dtype(value, array), array.shape[columns:])


def _checked_field(path: Path, dtype: np.dtype[Any], shape: tuple[Any, ...]) -> Field:
    if not is_storable(dtype):
        raise SchemaError(
            f"{label(path)} has dtype {excerpt(dtype)}, but columns hold only bools, numbers "
            "of up to 64 bits, str and bytes. Encode it as one of those."
        )
    if None in shape and not all(shape[1:]):
        raise SchemaError(
            f"{label(path)} has shape {excerpt(shape)}. Only the first axis may be None, and then "
            "no other may be 0."
        )
    if len(shape) > MAX_AXES or any((size or 0) < 0 for size in shape):
        raise SchemaError(
            f"{label(path)} has shape {excerpt(shape)}. "
            f"Give at most {MAX_AXES} axes, none negative."
        )
    return Field(path, as_dtype(dtype.name), shape)


def is_key(field: Field) -> bool:
    """Whether rows can be grouped by a field: it has one integer for each."""
    return field.dtype.kind in "iu" and set(field.shape) <= {1}
