"""Frozen weights as the caller wants them: new arrays or tensors, or its own ones filled."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aionet._internal import from_numpy, is_tensor, to_numpy
from rbcore.service._weights.frozen import Frozen, identity


def thaw(frozen: Frozen, tensors: bool) -> Any:
    """Return a copy in which each leaf has its own memory."""

    def copy(view: NDArray[Any], torch_dtype: str) -> Any:
        if tensors:
            return from_numpy(view.copy(), torch_dtype)
        return _widen(view, torch_dtype) if torch_dtype else view.copy()

    return frozen.map_arrays(copy)


class _Source:
    def __init__(self, view: NDArray[Any], torch_dtype: str) -> None:
        self.view, self.torch_dtype = view, torch_dtype


class _Copy(NamedTuple):
    target: Any
    source: _Source


class Filling:
    """The copies that fill `into`. Making one checks them all, and changes nothing."""

    def __init__(self, frozen: Frozen, into: Any) -> None:
        self._frozen = frozen  # the views are good only while it lives
        self._copies: dict[Hashable, _Copy] = {}
        self._has_values = False
        merged = self._match(frozen.map_arrays(_Source), into, "into")
        self._result = merged if self._has_values else into

    def run(self) -> Any:
        """Make all the copies. Ctrl-C is raised only after the last.

        Return `into`; or if the weights hold plain values too, a tree of those and its arrays.
        """
        copies, interruption = list(self._copies.values()), None
        while copies:
            try:
                while copies:
                    _fill(*copies[-1])
                    copies.pop()
            except (KeyboardInterrupt, SystemExit) as error:
                interruption = error
        if interruption is not None:
            raise interruption
        return self._result

    def _match(self, source: Any, target: Any, path: str) -> Any:
        if isinstance(source, dict):
            if not isinstance(target, Mapping):
                raise _mismatch(f"{path} is a {type(target).__name__}, but the weights have a dict")
            for key in (*source, *target):
                if key not in target:
                    raise _mismatch(f"{path} lacks the key {key!r}, which the weights have")
                if key not in source:
                    raise _mismatch(f"{path} has the key {key!r}, which the weights lack")
            return {
                key: self._match(source[key], target[key], f"{path}[{key!r}]") for key in source
            }
        if isinstance(source, list | tuple):
            if not isinstance(target, list | tuple) or len(target) != len(source):
                raise _mismatch(
                    f"{path} must be a list or tuple of {len(source)}, as in the weights"
                )
            pairs = enumerate(zip(source, target, strict=True))
            return type(source)(self._match(*pair, f"{path}[{index}]") for index, pair in pairs)
        if isinstance(source, _Source):
            _check(target, source, path)
            self._copies[identity(target), identity(source.view)] = _Copy(target, source)
            return target
        if is_tensor(target) or isinstance(target, np.ndarray | Mapping | list | tuple):
            kinds = type(target).__name__, type(source).__name__
            raise _mismatch(f"{path} is a {kinds[0]}, but the weights have a plain {kinds[1]}")
        self._has_values = True
        return source


def _check(target: Any, source: _Source, path: str) -> None:
    if is_tensor(target):
        torch = sys.modules["torch"]
        is_plain = type(target.detach()) is torch.Tensor and target.layout is torch.strided
        if not is_plain or target.is_meta or target.is_nested:
            raise _mismatch(f"{path} is not a plain, dense tensor with memory of its own")
        dtype, strides, is_writable = (
            str(target.dtype).removeprefix("torch."),
            target.stride(),
            True,
        )
    elif isinstance(target, np.ndarray):
        dtype, strides, is_writable = str(target.dtype), target.strides, target.flags.writeable
    else:
        raise _mismatch(f"{path} is a {type(target).__name__}, but the weights have an array")
    shape, wanted = tuple(target.shape), source.torch_dtype or str(source.view.dtype)
    if shape != source.view.shape:
        raise _mismatch(f"{path} has shape {shape}, but the weights have {source.view.shape}")
    if dtype != wanted or (source.torch_dtype and not is_tensor(target)):
        raise _mismatch(f"{path} has dtype {dtype}, but the weights have {wanted}")
    repeats = any(length > 1 and not stride for length, stride in zip(shape, strides, strict=True))
    if not is_writable or (repeats and source.view.size):
        raise _mismatch(f"{path} is read-only or broadcast, and so cannot be filled")


def _fill(target: Any, source: _Source) -> None:
    if not is_tensor(target):
        np.copyto(target, source.view)
        return
    torch = sys.modules["torch"]
    if target.is_cpu and not (target.is_conj() or target.is_neg()):
        np.copyto(to_numpy(target)[0], source.view)  # torch takes no read-only array
        torch.autograd.graph.increment_version(target)
    else:
        with torch.inference_mode():
            target.detach().copy_(from_numpy(source.view.copy(), source.torch_dtype))


def _mismatch(text: str) -> ValueError:
    return ValueError(f"{text}. Pass an into= that matches what is published. Nothing was changed.")


def _widen(carrier: NDArray[Any], torch_dtype: str) -> NDArray[np.float32]:
    if torch_dtype != "bfloat16":
        raise TypeError(f"the weights hold {torch_dtype}, which NumPy lacks. Pass tensors=True.")
    # A bfloat16 is exactly the upper half of a float32.
    bits = carrier.astype(np.int32)
    bits <<= 16
    return bits.view(np.float32)
