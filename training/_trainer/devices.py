"""Moving batches to the model's device, and figures back without waiting for each."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from rbcore import Ragged
from training._errors import SetupError
from training._metrics.base import Outputs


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


def enter_thread(gpu: torch.device | None) -> None:
    """Give a new thread the user's settings, which it does not start with."""
    torch.init_num_threads()
    if gpu is not None:
        torch.cuda.set_device(gpu)


def to_device(batch: Any, device: torch.device) -> Any:
    """Return `batch` with its tensors on `device`, in copies of their containers."""

    def move(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.to(device, non_blocking=device.type == "cuda")
        return part.to(device)

    return _converted(batch, move)


def pinned(batch: Any) -> Any:
    """Return `batch` in memory from which a GPU can fetch it while the host goes on."""

    def pin(part: Any) -> Any:
        is_plain = type(part) is Tensor and part.is_cpu and part.layout is torch.strided
        return part.pin_memory() if is_plain and part.is_contiguous() else part

    return _converted(batch, pin)


def is_remote(value: Any) -> bool:
    """Whether `value` is one number, and reading it would make the host wait for a GPU."""
    return isinstance(value, Tensor) and value.is_cuda and not value.ndim


def start_reading(outputs: Outputs) -> Outputs:
    """Return `outputs` with their single numbers on the host, valid after `finish_reading`."""
    copies = {
        key: value.detach().to("cpu", non_blocking=True)
        for key, value in outputs.items()
        if is_remote(value)
    }
    return {**outputs, **copies} if copies else outputs


def finish_reading(outputs: Outputs) -> None:
    for device in {value.device for value in outputs.values() if is_remote(value)}:
        torch.cuda.current_stream(device).synchronize()


def _converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to all within `value` that has a `to` method, and keep every type."""
    if isinstance(value, Ragged):
        return Ragged(_converted(value.values, convert), _converted(value.offsets, convert))
    if callable(getattr(value, "to", None)):
        return convert(value)
    if isinstance(value, list | tuple):
        parts = [_converted(part, convert) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, MappingProxyType):
        return MappingProxyType(_converted(dict(value), convert))
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if not (is_record or isinstance(value, Mapping)):
        return value
    result: Any = copy.copy(value)
    for name in _attributes(value):
        object.__setattr__(result, name, _converted(getattr(value, name), convert))  # if frozen too
    if isinstance(value, dict):  # Any other mapping keeps its items in an attribute.
        for key, part in value.items():
            result[key] = _converted(part, convert)
    return result


def _attributes(value: Any) -> Iterator[str]:
    yield from getattr(value, "__dict__", ())
    for kind in type(value).__mro__:
        slots = vars(kind).get("__slots__", ())
        yield from (name for name in slots if not name.startswith("__") and hasattr(value, name))
