"""Exact conversion of the values that cannot be copied as they are, and the errors for the rest."""

from collections.abc import Mapping, Sequence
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

_UNCHANGED = "Nothing was changed."
_MOST_FAULTS = 8
_LONGEST_SCHEMA = 1000


class Caster:
    """Fits values to the fields of one schema."""

    def __init__(self, kind: RowKind, fields: Sequence[Field], inferred: bool) -> None:
        self._kind = kind
        self._fields = fields
        self._inferred = inferred

    def cast(self, field: Field, value: object, count: int | None) -> NDArray[Any]:
        """Return `value` in the field's dtype. `count` is None for one row, and -1 for any."""
        array = as_array(field.path, value)
        if count is not None and array.shape == (0,):
            array = array.reshape(0, *field.shape)
        _check_shape(field, array.shape, count)
        if array.dtype.kind == "O" or (isinstance(value, list | tuple) and _may_round(array)):
            result, lost = _cast_objects(field, np.array(value, dtype=object))
        elif array.dtype.kind in "biufc":
            result, lost = _cast(array, field.dtype)
        else:
            raise SchemaError(
                f"{label(field.path)} holds {excerpt(array.dtype)}, not numbers. {_UNCHANGED}"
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

    def _advice(self, field: Field, value: object, array: NDArray[Any]) -> str:
        path, implied = self._kind.declared_as(field), self._kind.implied
        if not self._inferred or path[0] in implied or not is_storable(array.dtype):
            return ""
        wider = natural_dtype(value, array)
        if wider.kind != "f" or field.dtype.kind in "fc":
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


def _check_shape(field: Field, shape: tuple[int, ...], count: int | None) -> None:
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
    raise SchemaError(f"{label(field.path)} has shape {shape}, but {expected}. {_UNCHANGED}")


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
