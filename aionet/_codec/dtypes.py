"""NumPy dtypes as text. Only dtypes whose bytes are the whole value pass: none with pointers."""

import json
import re
from typing import Any

import numpy as np

MAX_TEXT_BYTES = 65535
_MAX_DEPTH = 8
_PLAIN = re.compile(r"[<>|](?:[biufcSUV][1-9]\d{0,9}|[mM]8(?:\[(?:[1-9]\d{0,8})?[a-zA-Z]{1,2}\])?)")


def dtype_to_text(dtype: np.dtype[Any]) -> bytes:
    """Raises TypeError unless the text gives this very dtype back."""
    spec = _describe(dtype)
    text = (spec if isinstance(spec, str) else json.dumps(spec)).encode()
    try:
        if len(text) <= MAX_TEXT_BYTES and dtype_from_text(text) == dtype:
            return text
    except ValueError:
        pass
    raise TypeError(f"an array of dtype {dtype}; convert it to a plain dtype with astype")


def dtype_from_text(text: bytes) -> np.dtype[Any]:
    """Raises ValueError for anything that `dtype_to_text` would not write."""
    try:
        dtype = _build(json.loads(text) if text.startswith(b"{") else text.decode("ascii"), 0)
    except (TypeError, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(f"the dtype {text[:60]!r} is not a plain NumPy dtype") from error
    if dtype.itemsize <= 0:
        raise ValueError(f"the dtype {text[:60]!r} has no size")
    return dtype


def _describe(dtype: np.dtype[Any]) -> object:
    if dtype.subdtype is not None:
        return [_describe(dtype.subdtype[0]), dtype.subdtype[1]]
    if dtype.names is None or dtype.fields is None:
        return dtype.str
    fields: list[tuple[Any, ...]] = [dtype.fields[name] for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": [_describe(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [str(field[2]) if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
    }


def _build(spec: Any, depth: int) -> np.dtype[Any]:
    if depth > _MAX_DEPTH:
        raise ValueError("fields are nested too deeply")
    if isinstance(spec, list):
        base, shape = spec
        return np.dtype((_build(base, depth + 1), tuple(shape)))
    if isinstance(spec, dict):
        formats = [_build(field, depth + 1) for field in spec["formats"]]
        offsets, itemsize = list(spec["offsets"]), int(spec["itemsize"])
        for field, offset in zip(formats, offsets, strict=True):
            if not 0 <= offset <= offset + field.itemsize <= itemsize:
                raise ValueError("a field lies outside its record")
        if not all(title is None or isinstance(title, str) for title in spec["titles"]):
            raise ValueError("a title is not text")
        record: Any = {key: list(spec[key]) for key in ("names", "titles", "offsets")}
        dtype: np.dtype[Any] = np.dtype(record | {"formats": formats, "itemsize": itemsize})
        return dtype
    if not _PLAIN.fullmatch(spec):
        raise ValueError("not a plain type code")
    plain: np.dtype[Any] = np.dtype(spec)
    return plain
