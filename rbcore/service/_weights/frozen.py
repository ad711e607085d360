"""Weights as one run of bytes that never changes, and a small tree that says what lies where."""

import itertools
import math
import os
import secrets
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aionet._internal import Outbox, check_carrier, is_tensor, to_numpy
from rbcore.service._weights.limits import TURN_BYTES, Limits

Bytes = NDArray[np.uint8]
# An array's offset, its shape, and its dtype's name in torch if NumPy lacks that, or else "".
Place = tuple[int, tuple[int, ...], str]

_COPYING_THREADS = 4  # one does not use all the bandwidth of memory


class Frozen(NamedTuple):
    """Holds no tensor, so that receiving it does not load torch.

    Attributes:
        tree: the weights, with an empty array of the same dtype for each array or tensor.
        places: one for each of those, depth first. Tied ones have the same.
        token: names these contents, whatever their version and their server.
        owner: whatever has to live while `data` is read.
    """

    version: int
    tree: Any
    places: list[Place]
    token: int
    data: Bytes
    owner: Any = None

    def manifest(self) -> dict[str, Any]:
        size = len(self.data)
        return {"tree": self.tree, "places": self.places, "token": self.token, "size": size}

    def map_arrays(self, function: Callable[[NDArray[Any], str], Any]) -> Any:
        """Rebuild the weights, with `function` applied to a view of each array, and its name."""
        places = iter(self.places)

        def visit(leaf: Any) -> Any:
            if type(leaf) is not np.ndarray:
                return leaf.copy() if type(leaf) is bytearray else leaf
            offset, shape, torch_dtype = next(places)
            return function(np.ndarray(shape, leaf.dtype, self.data, offset), torch_dtype)

        return map_leaves(visit, self.tree)

    def as_message(self) -> tuple[int, Any, dict[int, str]]:
        """The result of the operation `latest`."""
        places = zip(_array_positions(self.tree), self.places, strict=True)
        torch_dtypes = {position: place[2] for position, place in places if place[2]}
        return self.version, self.map_arrays(lambda view, _: view), torch_dtypes


class Plan:
    """Where each array will go. Making one copies no array, and raises what sending them would."""

    def __init__(self, weights: Any) -> None:
        self.size = 0
        self._places: list[Place] = []
        self._sources: dict[Hashable, tuple[Any, np.dtype[Any], Place]] = {}
        self._tree = map_leaves(self._add, weights)

    def check(self, limits: Limits, whose: str) -> None:
        """The publisher must hear of a mistake, not each actor."""
        _check_size(self._tree, self._places, self.size, limits, whose)

    def freeze(self, data: Bytes | None = None, owner: object = None) -> Frozen:
        data = np.empty(self.size, np.uint8) if data is None else data

        def copy(source: Any, dtype: np.dtype[Any], place: Place) -> None:
            array = to_numpy(source.cpu())[0] if is_tensor(source) else source
            np.copyto(np.ndarray(place[1], dtype, data, place[0]), array)

        sources = self._sources.values()
        # A device's current stream belongs to one thread.
        if self.size <= TURN_BYTES or not all(getattr(each[0], "is_cpu", True) for each in sources):
            for each in sources:
                copy(*each)
        else:
            threads = min(_COPYING_THREADS, len(os.sched_getaffinity(0)))
            with ThreadPoolExecutor(threads, "aionet-copy") as pool:
                list(pool.map(lambda each: copy(*each), sources))
        return Frozen(0, self._tree, self._places, new_token(), data, owner)

    def _add(self, leaf: Any) -> Any:
        torch_dtype = ""
        if is_tensor(leaf):
            leaf = leaf.detach()
            # One on a device stays there until its turn, so only one is ever copied twice.
            sample, torch_dtype = to_numpy(leaf if leaf.is_cpu else leaf.new_empty(0).cpu())
            dtype = sample.dtype
        elif type(leaf) is np.ndarray:
            dtype = leaf.dtype
        else:
            return leaf.copy() if type(leaf) is bytearray else leaf
        key = identity(leaf)
        if key not in self._sources:
            self._sources[key] = leaf, dtype, (self.size, tuple(leaf.shape), torch_dtype)
            self.size += math.prod(leaf.shape) * dtype.itemsize
        self._places.append(self._sources[key][2])
        return np.empty(0, dtype)


def identity(leaf: Any) -> Hashable:
    """The same for two arrays, or two tensors, that are tied."""
    if isinstance(leaf, np.ndarray):
        return leaf.ctypes.data, leaf.shape, leaf.strides, leaf.dtype
    signs = leaf.is_conj(), leaf.is_neg()
    return leaf.device, leaf.data_ptr(), leaf.shape, leaf.stride(), leaf.dtype, signs


def new_token() -> int:
    return 1 + secrets.randbits(62)


def from_manifest(manifest: Any, version: int, data: Bytes, owner: object = None) -> Frozen:
    return Frozen(version, manifest["tree"], manifest["places"], manifest["token"], data, owner)


def from_message(version: int, tree: Any, torch_dtypes: dict[int, str]) -> Frozen:
    """Undo `Frozen.as_message`."""
    frozen = Plan(tree).freeze()
    places = [
        (offset, shape, torch_dtypes.get(position, ""))
        for position, (offset, shape, _) in zip(_array_positions(tree), frozen.places, strict=True)
    ]
    return frozen._replace(version=version, places=places)


def check_manifest(manifest: Any, limits: Limits) -> None:
    """Raise unless every subscriber could read what a publisher has described."""
    match manifest:
        case {"tree": tree, "places": list(places), "token": int(), "size": int(size)} if size >= 0:
            _check_size(tree, places, size, limits, "server")
        case _:
            raise ValueError("a manifest needs a tree, a list of places, a token and a size.")
    leaves = _leaves(tree)
    arrays = [leaf for leaf in leaves if type(leaf) is np.ndarray]
    if len(arrays) != len(places) or any(map(is_tensor, leaves)):
        raise ValueError("a manifest needs one place for each array, and holds no tensor.")
    for array, place in zip(arrays, places, strict=True):
        match place:
            case (int(offset), tuple(shape), str(torch_dtype)) if (
                all(type(number) is int and number >= 0 for number in (offset, *shape))
                and offset + np.broadcast_to(np.empty((), array.dtype), shape).nbytes <= size
            ):
                check_carrier(array.dtype, torch_dtype)
            case _:
                raise ValueError(f"the place {place!r:.100} lies outside the weights' bytes.")


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild `tree` from plain containers, with `function` applied to each leaf in order."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(function, value) for value in tree]
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, value) for value in tree)
    return function(tree)


def _leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves


def _array_positions(tree: Any) -> Iterator[int]:
    are_arrays = [type(leaf) is np.ndarray for leaf in _leaves(tree)]
    return itertools.compress(itertools.count(), are_arrays)


def _check_size(tree: Any, places: list[Place], size: int, limits: Limits, whose: str) -> None:
    measure = Outbox(limits.message, limits.message).measure
    limits.check(size + measure(tree), whose)
    # The tree lies as deep as this in the messages that carry it.
    measure(("call", 0, "draft", ("", {"tree": tree, "places": places})))
