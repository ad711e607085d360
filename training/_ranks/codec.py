"""What a checkpoint can hold, as JSON followed by raw bytes. Ranks never exchange pickles."""

import collections
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from training._errors import SetupError

_SEQUENCES: dict[str, Any] = {"size": torch.Size, "list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, Any] = {"ordered": collections.OrderedDict, "counter": collections.Counter}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def encode(value: Any) -> Tensor:
    """Return `value` as a tensor of bytes. Equal values give equal bytes."""
    blobs: list[bytes] = []
    tree = _describe(value, blobs)
    head = json.dumps([tree, list(map(len, blobs))]).encode()
    data = bytearray().join([len(head).to_bytes(8, "little"), head, *blobs])
    return torch.frombuffer(data, dtype=torch.uint8)


def decode(message: Tensor) -> Any:
    """Return what `encode` was given, with its tensors on the CPU."""
    data = message.numpy()
    end = 8 + int.from_bytes(data[:8].tobytes(), "little")
    tree, sizes = json.loads(data[8:end].tobytes())
    # Each copy is aligned, and has memory of its own.
    return _build(tree, (blob.copy() for blob in np.split(data[end:], np.cumsum(sizes, dtype=int))))


def _describe(value: Any, blobs: list[bytes]) -> Any:
    if isinstance(value, Tensor):
        if value.is_sparse:
            return ["sparse", _describe(value.to_dense(), blobs)]
        flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).view(-1)
        blobs.append(flat.view(torch.uint8).numpy().tobytes() if len(flat) else b"")
        return ["tensor", str(value.dtype), value.shape]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
        blobs.append(value.tobytes())
        return [
            "array" if isinstance(value, np.ndarray) else "scalar",
            value.dtype.str,
            value.shape,
        ]
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        blobs.append(value)
        return ["bytes"]
    if isinstance(value, complex | torch.dtype | torch.device):
        return [type(value).__name__, str(value)]
    if isinstance(value, Mapping):
        name = next((name for name, kind in _MAPPINGS.items() if type(value) is kind), "dict")
        versions = getattr(value, "_metadata", None)  # A module's state has those of its layers.
        return [name, _describe(list(value.items()), blobs), _describe(versions, blobs)]
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return [name, *(_describe(part, blobs) for part in value)]
    raise SetupError(
        f"ranks cannot exchange a {type(value).__name__}. In registered state, use tensors, "
        "NumPy arrays, numbers, strings, and dicts and lists of those."
    )


def _build(tree: Any, blobs: Iterator[Any]) -> Any:
    match tree:
        case [name, *parts] if name in _SEQUENCES:
            return _SEQUENCES[name]([_build(part, blobs) for part in parts])
        case ["dict" | "ordered" | "counter" as name, items, versions]:
            mapping = _MAPPINGS.get(name, dict)(dict(_build(items, blobs)))
            if (versions := _build(versions, blobs)) is not None and name == "ordered":
                mapping._metadata = versions
            return mapping
        case ["tensor", dtype, shape]:
            if not len(blob := next(blobs)):
                return torch.empty(shape, dtype=_DTYPES[dtype])
            return torch.from_numpy(blob).view(_DTYPES[dtype]).view(shape)
        case ["sparse", dense]:
            return _build(dense, blobs).to_sparse()
        case ["array" | "scalar" as name, dtype, shape]:
            array = np.frombuffer(next(blobs), dtype).reshape(shape)
            return array if name == "array" else array[()]
        case ["bytes"]:
            return next(blobs).tobytes()
        case ["complex", text]:
            return complex(text)
        case ["dtype", text]:
            return _DTYPES[text]
        case ["device", text]:
            return torch.device(text)
    return tree
