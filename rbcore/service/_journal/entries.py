"""Values as MessagePack, with each array as its dtype, its shape and its bytes."""

from typing import Any, TypeVar

import msgspec
import numpy as np

_T = TypeVar("_T")

# What a record that passes its checksum, and yet makes no sense, can raise on its way in.
MALFORMED = (
    msgspec.MsgspecError,
    LookupError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
)


def _flatten(array: Any) -> tuple[str, tuple[int, ...], memoryview]:
    return array.dtype.str, array.shape, np.ascontiguousarray(array).data


encode = msgspec.msgpack.Encoder(enc_hook=_flatten).encode


def decode(data: bytes, kind: type[_T]) -> _T:
    """Return a value of this type. Arrays that the type does not name need `with_arrays`."""
    return msgspec.msgpack.decode(data, type=kind, dec_hook=lambda _, tree: with_arrays(tree))


def with_arrays(tree: Any) -> Any:
    match tree:
        case [str(dtype), list(shape), bytes(data)]:
            return np.frombuffer(data, _plain_dtype(dtype)).reshape(shape)
        case list():
            return [with_arrays(each) for each in tree]
        case dict():
            return {key: with_arrays(each) for key, each in tree.items()}
    return tree


def _plain_dtype(text: str) -> np.dtype[Any]:
    if not (text[:1] in "<|" and text[1:2] in tuple("biufc") and text[2:].isdecimal()):
        raise ValueError(f"{text[:20]!r} is no dtype of a field")
    return np.dtype(text)
