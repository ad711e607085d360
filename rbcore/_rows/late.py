"""Blanks for the fields that a writer leaves out, because they are given later."""

from collections.abc import Collection, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from rbcore._errors import SchemaError
from rbcore._rows.fields import Field
from rbcore._rows.foreign import as_dict


def with_blanks(data: Any, fields: Sequence[Field], late: Collection[str], single: bool) -> Any:
    """What is no row, or no batch of columns, is left for the schema to refuse."""
    if type(data) is not dict:
        data = as_dict(data, [field for field in fields if field.path[0] not in late])
    if not isinstance(data, Mapping):
        return data
    column: Any = data
    result = dict(data.items())
    while isinstance(column, Mapping):
        column = next(iter(column.values()), ())
    count = 1 if single or not isinstance(column, Sized) or not _has_axis(column) else len(column)
    for field in fields:
        if (name := field.path[0]) not in late:
            continue
        if name in result:
            raise SchemaError(
                f"field {name!r} is late. Leave it out, and give it with update. Nothing was added."
            )
        if field.is_variable:
            blank = {"str": "", "bytes": b""}.get(field.text, np.empty((0, *field.shape[1:])))
            result[name] = blank if single else [blank] * count
        else:
            result[name] = np.zeros(field.shape if single else (count, *field.shape), field.dtype)
    return result


def _has_axis(column: object) -> bool:
    return getattr(column, "ndim", 1) > 0
