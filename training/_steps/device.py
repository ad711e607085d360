"""Choosing a device, and moving batches to it."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch

from training._errors import SetupError


def usable_device(name: str | torch.device) -> torch.device:
    """Return the device called `name`, or refuse it. Under torchrun, "cuda" is the rank's own."""
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        return torch.empty(0, device=device).device
    except Exception as error:  # Each kind of missing device has an error class of its own.
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise SetupError(
            f'device {str(name)!r} cannot be used: {cause}. Choose another, such as "cpu".'
        ) from error


def to_device(value: Any, device: torch.device) -> Any:
    """Return `value` with its tensors on `device`, in copies of their containers."""
    if callable(move := getattr(value, "to", None)):
        return move(device)
    if isinstance(value, list | tuple):
        parts = [to_device(part, device) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, dict):
        moved = _with_moved_attributes(value, list(getattr(value, "__dict__", ())), device)
        for key, part in value.items():
            moved[key] = to_device(part, device)
        return moved
    if isinstance(value, Mapping):
        return {key: to_device(part, device) for key, part in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _with_moved_attributes(value, [f.name for f in dataclasses.fields(value)], device)
    return value


def _with_moved_attributes(value: Any, names: list[str], device: torch.device) -> Any:
    moved = copy.copy(value)
    for name in names:
        object.__setattr__(moved, name, to_device(getattr(value, name), device))  # Even if frozen.
    return moved
