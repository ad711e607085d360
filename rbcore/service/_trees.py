"""Nested dicts, lists and tuples of arrays."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild `tree` from plain containers, with `function` applied to each leaf in order."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(function, value) for value in tree]
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, value) for value in tree)
    return function(tree)


def map_columns(function: Callable[..., Any], *columns: Any) -> Any:
    """Apply `function` to each field, across sets of columns that have the same fields."""
    if isinstance(columns[0], Mapping):
        return {
            field: map_columns(function, *(each[field] for each in columns)) for field in columns[0]
        }
    return function(*columns)


def schema_bytes(schema: Any) -> int:
    """The size of one row, or of one field."""
    if isinstance(schema, Mapping):
        return sum(map(schema_bytes, schema.values()))
    dtype, shape = schema
    return int(np.dtype(dtype).itemsize * math.prod(shape))
