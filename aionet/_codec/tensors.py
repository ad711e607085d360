"""CPU tensors as NumPy arrays and back, without loading torch until one arrives."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

from numpy.typing import NDArray

if TYPE_CHECKING:
    import numpy as np
    import torch

# NumPy has no such types, so they travel as integers of the same width.
_CARRIERS = {
    "bfloat16": "int16",
    "float8_e4m3fn": "uint8",
    "float8_e4m3fnuz": "uint8",
    "float8_e5m2": "uint8",
    "float8_e5m2fnuz": "uint8",
}


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    # Whoever holds a tensor has imported torch already.
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_type is not None and isinstance(value, tensor_type)


def to_numpy(tensor: torch.Tensor) -> tuple[NDArray[Any], str]:
    """Return a view of the tensor, and its dtype's name if NumPy lacks that dtype, else ""."""
    if tensor.device.type != "cpu":
        raise TypeError(f"a tensor on {tensor.device}; call .cpu() on it first")
    name = str(tensor.dtype).removeprefix("torch.")
    try:
        plain = tensor.detach().resolve_conj().resolve_neg()
        if name in _CARRIERS:
            return plain.view(getattr(sys.modules["torch"], _CARRIERS[name])).numpy(), name
        return plain.numpy(), ""
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"a {name} tensor with layout {tensor.layout}; make it a plain, dense tensor"
        ) from error


def from_numpy(array: NDArray[Any], dtype_name: str) -> torch.Tensor:
    """Undo `to_numpy`. The tensor shares the array's memory."""
    import torch

    if not dtype_name:
        return torch.from_numpy(array)
    check_carrier(array.dtype, dtype_name)
    return torch.from_numpy(array).view(getattr(torch, dtype_name))


def check_carrier(dtype: np.dtype[Any], dtype_name: str) -> None:
    """Raise ValueError unless `to_numpy` could have given the two."""
    if dtype_name and _CARRIERS.get(dtype_name) != dtype.name:
        raise ValueError(f"a {dtype_name!r} tensor cannot travel as {dtype}")
