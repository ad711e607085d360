"""Rows with every kind of field, and columns as plain values that can be compared."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

import rbcore

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
SCHEMA = {
    **{name: name for name in ["bool", *INTEGERS, *FLOATS]},
    "image": ("uint8", (2, 1, 3)),
    "waves": ("complex64", (2,)),
    "hollow": ("int8", (2, 0)),
    "nested": {"real": "float32", "imag": "float32", "deep": {"x": ("bfloat16", (2,))}},
    "a.b": "int8",
    "tokens": ("int32", (None,)),
    "nodes": ("bfloat16", (None, 2, 3)),
    "text": str,
    "png": bytes,
}


def columns(count, schema=SCHEMA):
    random = np.random.default_rng(0)

    def numbers(name, shape):
        if name == "bool":
            return random.random(shape) < 0.5
        if name in INTEGERS:
            limits = np.iinfo(name)
            return random.integers(limits.min, limits.max, shape, name, endpoint=True)
        values = random.normal(size=shape)
        values.flat[:1] = np.inf
        if name.startswith("complex"):
            values = values + 1j * random.normal(size=shape)
        return values.astype(ml_dtypes.bfloat16 if name == "bfloat16" else name)

    def column(entry):
        if isinstance(entry, dict):
            return {key: column(part) for key, part in entry.items()}
        if entry is str:
            return ["é\0🙂"[: row % 4] for row in range(count)]
        if entry is bytes:
            return [random.bytes(row % 3) for row in range(count)]
        name, shape = entry if isinstance(entry, tuple) else (entry, ())
        if None not in shape:
            return numbers(name, (count, *shape))
        offsets = np.cumsum([0, *(np.arange(count) % 4)])
        return rbcore.Ragged(numbers(name, (offsets[-1], *shape[1:])), offsets)

    return column(schema)


def filled(count):
    buffer = rbcore.ReplayBuffer(count, schema=SCHEMA)
    buffer.extend(columns(count))
    return buffer


def plain(column):
    if isinstance(column, Mapping):
        return {key: plain(part) for key, part in column.items()}
    if isinstance(column, rbcore.Ragged):
        return column.values.dtype.name, [row.tolist() for row in column]
    return column if isinstance(column, list) else (column.dtype.name, column.tolist())


def held(buffer):
    return plain(buffer.get(buffer.ids()))
