"""Published weights: one copy of the newest version, which every client is sent."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aionet._internal import Line, Outbox, Signal, from_numpy, is_tensor, on_thread, to_numpy
from rbcore.service._journal.entries import encode
from rbcore.service._journal.journal import Journal
from rbcore.service._table.changes import LOCAL, NO_CALL, Fact

_LARGE_BYTES = 64 << 20


class Version(Fact):
    """Weights with this number may have been seen."""

    name: str
    number: int


class Published(NamedTuple):
    """Holds no tensor, so that receiving it does not load torch."""

    version: int
    tree: Any
    torch_dtypes: dict[int, str]  # by position, the leaves whose dtype NumPy lacks


class WeightStore:
    def __init__(self) -> None:
        self.versions: dict[str, int] = {}
        self.changed = Signal()
        self._newest: dict[str, Published] = {}
        self._restored = False
        self.journal: Journal | None = None
        self._recorded: dict[str, int] = {}
        self._publishers = Line()

    def restore(self, versions: dict[str, int]) -> None:
        """Number on from an earlier server's versions."""
        self._restored = True
        for name, version in versions.items():
            self._pass(name, version)
            self.versions.setdefault(name, version)

    def version(self, name: str) -> int:
        """The newest version, or 0 before the first."""
        return self.versions.get(name, 0)

    def highest(self) -> dict[str, int]:
        """The versions for a snapshot, with those that the journal has and `publish` waits for."""
        names = self.versions | self._recorded
        return {name: max(self.version(name), self._recorded.get(name, 0)) for name in names}

    async def publish(self, name: str, weights: Any, max_bytes: int) -> int:
        """Copy the weights, and make them the next version. Cancelling it publishes nothing."""
        sizes: list[int] = []
        map_leaves(lambda leaf: sizes.append(getattr(leaf, "nbytes", 0)), weights)
        copy = None if sum(sizes) > _LARGE_BYTES else freeze(weights, max_bytes)
        async with self._publishers:
            copy = copy or await on_thread(lambda: freeze(weights, max_bytes))
            while self.journal is not None and self._record(name, self.version(name) + 1):
                await self.journal.sync()
            self._put(name, copy._replace(version=self.version(name) + 1))
        return self.version(name)

    def _put(self, name: str, published: Published) -> None:
        self._newest[name] = published
        self.versions[name] = published.version
        self.changed.notify()

    def _record(self, name: str, version: int) -> bool:
        """Put a version into the journal. Return whether that has yet to reach the disk."""
        if self.journal is None:
            return False
        if version > self._recorded.get(name, 0):
            self._recorded[name] = version
            self.journal.append(encode((None, Version(name, version), LOCAL, NO_CALL)))
            self._recorded_at = self.journal.appended
        return self.journal.synced < self._recorded_at

    def newest(self, name: str) -> Published:
        return self._newest[name]

    async def wait(self, name: str, newer_than: int, inherited: bool) -> None:
        """Wait for a later version. Cancelling it changes nothing.

        Any weights here are newer than a version that is `inherited` from an earlier server.
        """
        inherited = inherited or (self._restored and newer_than > self.version(name))
        while name not in self._newest or (self.version(name) <= newer_than and not inherited):
            await self.changed.wait()
        self._pass(name, newer_than)

    def _pass(self, name: str, version: int) -> None:
        """Renumber the newest weights if need be, so that no client sees versions fall."""
        if name in self._newest and self.version(name) <= version:
            self._record(name, version + 1)
            self._put(name, self._newest[name]._replace(version=version + 1))

    def describe(self) -> str:
        held = ", ".join(f"{name!r} at version {self.version(name)}" for name in self._newest)
        return f"the server has published {held or 'nothing yet'}"


def freeze(weights: Any, max_bytes: int) -> Published:
    """Copy `weights`, with tensors as arrays. It raises what sending them would."""
    positions = itertools.count()
    torch_dtypes = {}

    def copy(leaf: Any) -> Any:
        position = next(positions)
        if is_tensor(leaf):
            leaf, torch_dtype = to_numpy(leaf.detach().cpu())
            if torch_dtype:
                torch_dtypes[position] = torch_dtype
        return leaf.copy() if isinstance(leaf, np.ndarray | bytearray) else leaf

    published = Published(0, map_leaves(copy, weights), torch_dtypes)
    # The publisher must hear of a mistake, not each actor.
    measure = Outbox(max_bytes, max_bytes).measure
    measure(published.tree)
    measure(("result", 0, tuple(published)))
    return published


def thaw(published: Published, tensors: bool) -> Any:
    """Return received weights as the caller wants them."""
    if not tensors and not published.torch_dtypes:
        return published.tree
    positions = itertools.count()

    def convert(leaf: Any) -> Any:
        torch_dtype = published.torch_dtypes.get(next(positions), "")
        if tensors and isinstance(leaf, np.ndarray):
            return from_numpy(leaf, torch_dtype)
        return _widen(leaf, torch_dtype) if torch_dtype else leaf

    return map_leaves(convert, published.tree)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild `tree` from plain containers, with `function` applied to each leaf in order."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(function, value) for value in tree]
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, value) for value in tree)
    return function(tree)


def _widen(carrier: NDArray[Any], torch_dtype: str) -> NDArray[np.float32]:
    if torch_dtype != "bfloat16":
        raise TypeError(f"the weights hold {torch_dtype}, which NumPy lacks. Pass tensors=True.")
    # A bfloat16 is exactly the upper half of a float32.
    bits = carrier.astype(np.int32)
    bits <<= 16
    return bits.view(np.float32)
