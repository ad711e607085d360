"""Exact conversion of the values that cannot be copied as they are, and the errors for the rest."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbcore._errors import SchemaError
from rbcore._rows.excerpts import excerpt, listing
from rbcore._rows.fields import (
    Field,
    Path,
    as_array,
    export_schema,
    is_storable,
    label,
    natural_dtype,
)
from rbcore._rows.kinds import RowKind
from rbcore._rows.ragged import Ragged

_UNCHANGED = "Nothing was changed."
_MOST_FAULTS = 8
_LONGEST_SCHEMA = 1000


class Caster:
    """Fits values to the fields of one schema."""

    def __init__(self, kind: RowKind, fields: Sequence[Field], inferred: bool) -> None:
        self._kind = kind
        self._fields = fields
        self._by_path = {field.path: field for field in fields}
        self._inferred = inferred

    def cast(self, field: Field, value: object, count: int | None) -> NDArray[Any]:
        """Return `value` in the field's dtype. `count` is None for one row, and -1 for any."""
        array = as_array(field.path, value)
        if count is not None and array.shape == (0,):
            array = array.reshape(0, *field.shape)
        _check_shape(field, array.shape, count, self._length_advice)
        if array.dtype.name == "bfloat16":
            if array.dtype == field.dtype:
                return np.asarray(array, order="C")
            array = array.astype(np.float32)
        if array.dtype.kind == "O" or (isinstance(value, list | tuple) and _may_round(array)):
            result, lost = _cast_objects(field, np.array(value, dtype=object))
        elif array.dtype.kind in "biufc":
            result, lost = _cast(array, field.dtype)
        else:
            fix = "For text, give it str in the schema. " if array.dtype.kind == "U" else ""
            raise SchemaError(
                f"{label(field.path)} holds {excerpt(array.dtype)}, not numbers. {fix}{_UNCHANGED}"
            )
        if lost.any():
            where = np.unravel_index(lost.argmax(), lost.shape)
            row = "" if count is None else f" in row {where[0]}"
            shown = excerpt(format(array[where]))
            raise SchemaError(
                f"{label(field.path)} has the value {shown}{row}, which {field.dtype} "
                f"cannot hold. {_UNCHANGED}{self._advice(field, value, array)}"
            )
        return result

    def one_value(self, field: Field, value: object) -> bytes | NDArray[Any]:
        """Return one row's value of a variable field, as it is stored."""
        if field.text == "bytes" and isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if field.text == "str" and isinstance(value, str):
            try:
                return str.encode(value)
            except UnicodeEncodeError as error:
                raise SchemaError(
                    f"{label(field.path)} has text that UTF-8 cannot encode, at character "
                    f"{error.start}. Store it as bytes, or replace that one. {_UNCHANGED}"
                ) from None
        if field.text:
            raise SchemaError(
                f"{label(field.path)} holds {field.text}, not {type(value).__name__}. {_UNCHANGED}"
            )
        if (shape := as_array(field.path, value).shape) != (0,) and (
            not shape or shape[1:] != field.shape[1:]
        ):
            raise SchemaError(
                f"{label(field.path)} has shape {shape}, but the buffer stores {field.shape}. "
                f"{_UNCHANGED}"
            )
        return self.cast(field._replace(shape=field.shape[1:]), value, -1)

    def many_values(self, field: Field, column: Any, count: int) -> tuple[Any, Any] | list[Any]:
        """Return a variable field's checked values and offsets, or a list of unchecked values."""
        if isinstance(column, Ragged) and not field.text:
            values = self.one_value(field, column.values)
            offsets = _checked_offsets(field, column.offsets, len(values))
        elif not (isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0):
            raise SchemaError(
                f"{label(field.path)} is a {type(column).__name__}, but its column must be a list "
                f"with a value for each row{'' if field.text else ', or a Ragged'}. {_UNCHANGED}"
            )
        if count not in (-1, len(column)):
            raise SchemaError(
                f"{label(field.path)} has {len(column)} rows, but {count} were expected. "
                f"{_UNCHANGED}"
            )
        return (values, offsets) if isinstance(column, Ragged) else list(column)

    def _length_advice(self, field: Field, shape: tuple[int, ...]) -> str:
        is_alike = len(shape) == len(field.shape) > 0 and shape[1:] == field.shape[1:]
        if not is_alike or field.path[0] in (*self._kind.implied, *self._kind.fixed):
            return ""
        varying = field._replace(shape=(None, *shape[1:]))
        fields = [varying if f == field else f for f in self._fields]
        schema = export_schema([f for f in fields if f.path[0] not in self._kind.implied])
        return f" If its length varies, pass schema={excerpt(schema, _LONGEST_SCHEMA)}"

    def _advice(self, field: Field, value: object, array: NDArray[Any]) -> str:
        path, implied = self._kind.declared_as(field), self._kind.implied
        if not self._inferred or path[0] in implied or not is_storable(array.dtype):
            return ""
        wider = natural_dtype(value, array)
        if field.dtype.name == "bfloat16" or None in (known := self._by_path[path]).shape:
            return ""
        if wider.kind != "f" or known.dtype.kind in "fc":
            wider = np.promote_types(wider, field.dtype)
        if _cast(array, wider)[1].any():
            wider = array.dtype
        fields = [f for f in self._fields if f.path[0] not in implied]
        schema = export_schema([f._replace(dtype=wider) if f.path == path else f for f in fields])
        fix = f"pass schema={schema}"
        if len(fix) > _LONGEST_SCHEMA:
            fix = f"pass a schema= that gives {label(path)} the dtype {wider}."
        return f" The dtype came from the first row; to widen it, {fix}"


def wrong_fields(path: Path, expected: Sequence[str], given: object, partial: bool) -> SchemaError:
    if not isinstance(given, Mapping):
        return SchemaError(
            f"{label(path)} must be a dict with the fields {listing(expected)}, "
            f"not {type(given).__name__}. {_UNCHANGED}"
        )
    known = set(expected)
    faults = _faults(path, [key for key in given if key not in known], "unknown")
    if not partial:
        faults += _faults(path, [key for key in expected if key not in given], "missing")
    return SchemaError(f"{', and '.join(faults)}: the fields are {listing(expected)}. {_UNCHANGED}")


def _faults(path: Path, keys: Sequence[object], fault: str) -> list[str]:
    faults = [f"{label((*path, str(key)))} is {fault}" for key in keys[:_MOST_FAULTS]]
    if rest := len(keys) - len(faults):
        faults.append(f"{rest:,} more {'is' if rest == 1 else 'are'} {fault}")
    return faults


def as_integers(what: str, values: object) -> NDArray[np.int64]:
    """Return one integer, or a sequence of them, as an int64 array."""
    array = np.asarray(list(values) if isinstance(values, set | frozenset) else values)
    if array.size and (array.dtype.kind not in "iu" or array.max() > np.iinfo(np.int64).max):
        raise TypeError(f"{what} must be integers that fit int64, not {excerpt(array.dtype)}.")
    if array.ndim > 1:
        raise ValueError(f"{what} must have one axis, not the shape {array.shape}.")
    return array.astype(np.int64)


def flat_priorities(ids: Any, priorities: Any) -> tuple[Any, Any]:
    """Return ids of any shape along one axis, and likewise priorities that have their shape."""
    if np.ndim(ids) < 2:
        return ids, priorities
    ids, priorities = np.asarray(ids), np.asarray(priorities)
    if priorities.shape not in (ids.shape, ()):
        raise ValueError(
            f"priorities have the shape {priorities.shape}, but the ids have {ids.shape}. "
            f"For one a window, pass ids[:, burn_in]. {_UNCHANGED}"
        )
    return ids.reshape(-1), np.where(ids == -1, 0, priorities).reshape(-1)


def flat_columns(ids: Any, columns: Any) -> tuple[Any, Any]:
    """As `flat_priorities`, for columns. Those of variable fields are flat already."""
    if np.ndim(ids) < 2:
        return ids, columns
    ids = np.asarray(ids)

    def flat(path: Path, column: Any) -> Any:
        if isinstance(column, Mapping):
            return {key: flat((*path, key), part) for key, part in column.items()}
        is_flat = isinstance(column, list) and len(column) == ids.size != len(ids)
        if is_flat or isinstance(column, Ragged):
            return column
        array = as_array(path, column)
        if array.shape[: ids.ndim] != ids.shape:
            raise SchemaError(
                f"{label(path)} has shape {array.shape}, but the ids have {ids.shape}. {_UNCHANGED}"
            )
        return array.reshape(ids.size, *array.shape[ids.ndim :])

    return ids.reshape(-1), flat((), columns)


def _checked_offsets(field: Field, given: object, length: int) -> NDArray[np.int64]:
    offsets = np.array(as_array(field.path, given))
    if offsets.ndim == 1 and offsets.size and offsets.dtype.kind in "iu":
        offsets = offsets.astype(np.int64)
        if offsets[0] == 0 and offsets[-1] == length and (offsets[:-1] <= offsets[1:]).all():
            return offsets
    raise SchemaError(
        f"{label(field.path)} has offsets that do not fit its {length} values. They must be "
        f"integers that rise from 0 to {length}, with one more than there are rows. {_UNCHANGED}"
    )


def _check_shape(
    field: Field,
    shape: tuple[int, ...],
    count: int | None,
    advise: Callable[[Field, tuple[int, ...]], str],
) -> None:
    if count is None:
        if shape == field.shape:
            return
        expected = f"the buffer stores {field.shape}"
    elif not shape or shape[1:] != field.shape:
        expected = f"the buffer stores {field.shape}, and a column has an axis of rows before that"
    elif count in (-1, shape[0]):
        return
    else:
        expected = f"{count} rows were expected"
    row = shape if count is None else shape[1:]
    advice = "" if row == field.shape else advise(field, row)
    raise SchemaError(
        f"{label(field.path)} has shape {shape}, but {expected}. {_UNCHANGED}{advice}"
    )


def _may_round(array: NDArray[Any]) -> bool:
    """Whether NumPy may have rounded a large integer in a list that it read as floats."""
    return array.dtype == np.float64 and bool((np.abs(array) >= 2.0**53).any())


def _cast_objects(field: Field, items: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    result = np.zeros(items.shape, field.dtype)
    lost = np.ones(items.shape, bool)
    for where, item in np.ndenumerate(items):
        number = as_array(field.path, item)
        if number.ndim == 0 and number.dtype.kind in "biufc":
            result[where], lost[where] = _cast(number, field.dtype)
    return result, lost


def _cast(array: NDArray[Any], dtype: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return the converted array, and which elements changed by more than a float's rounding."""
    if array.dtype.kind == "c" and dtype.kind != "c":
        result, lost = _cast(array.real, dtype)
        return result, lost | (array.imag != 0)
    if dtype.name == "bfloat16":
        wide, lost = _cast(array, np.dtype(np.float32))
        back = (result := wide.astype(dtype)).astype(np.float32)
        is_exact = array.dtype.kind != "f"
        return result, lost | (back != wide if is_exact else np.isfinite(wide) & ~np.isfinite(back))
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
        if array.dtype == dtype or array.dtype.kind == "b":
            return result, np.zeros((), bool)
        if array.dtype.kind in "fc" and dtype.kind in "fc":
            return result, np.isfinite(array) & ~np.isfinite(result)
        # A round trip alone misses values that wrap or saturate both ways.
        back = result.real.astype(array.dtype)
        return result, (back != array) | ~_within(array, dtype) | ~_within(result.real, array.dtype)


def _within(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[np.bool_]:
    if dtype.kind not in "iu" or array.dtype.kind == "b":
        return np.ones((), bool)
    limits = np.iinfo(dtype)
    if array.dtype.kind == "f":
        return (array >= np.float64(limits.min)) & (array < np.float64(limits.max + 1))
    return (array >= limits.min) & (array <= limits.max)
