from collections.abc import Collection, Iterator, Mapping
from os import PathLike
from typing import Any, Never, SupportsFloat, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rbcore._batch import Batch
from rbcore._core import Core
from rbcore._samplers.base import Sampler

class ArrayBuffer:
    @property
    def _core(self) -> Core: ...
    def __len__(self) -> int: ...
    @property
    def capacity(self) -> int: ...
    @property
    def max_uses(self) -> int | None: ...
    @property
    def sampler(self) -> Sampler: ...
    @property
    def schema(self) -> dict[str, Any] | None: ...
    @property
    def stale_updates(self) -> int: ...
    def sample(self, batch_size: int, *, beta: float = 0.4, replace: bool = True) -> Batch: ...
    def sample_windows(
        self,
        batch_size: int,
        *,
        length: int,
        by: str | tuple[str, ...] | None = None,
        pad: bool = False,
        beta: float = 0.4,
        replace: bool = True,
        stride: int = 1,
        burn_in: int = 0,
    ) -> Batch: ...
    def sample_groups(
        self, count: int, *, by: str | tuple[str, ...], beta: float = 0.4, replace: bool = True
    ) -> list[Batch]: ...
    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None: ...
    def ids(self) -> NDArray[np.int64]: ...
    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]: ...
    def scan(self, batch_size: int = 4096) -> Iterator[Batch]: ...
    def get(self, ids: ArrayLike) -> Batch: ...
    def update(self, ids: ArrayLike, columns: Mapping[str, Any]) -> None: ...
    def delete(self, ids: ArrayLike) -> None: ...
    def clear(self) -> None: ...
    def reseed(self, seed: int | None) -> None: ...
    def save(self, path: str | PathLike[str]) -> None: ...

class ReplayBuffer(ArrayBuffer):
    def __init__(
        self,
        capacity: int,
        *,
        sampler: Sampler | None = None,
        schema: Mapping[str, Any] | None = None,
        max_uses: int | None = None,
        seed: int | None = None,
        capacity_bytes: int | None = None,
        compress: Collection[str | tuple[str, ...]] = (),
        storage_dir: str | PathLike[str] | None = None,
    ) -> None: ...
    def add(self, row: Mapping[str, Any], *, priority: SupportsFloat | None = None) -> int: ...
    def extend(self, columns: Any, *, priorities: ArrayLike | None = None) -> NDArray[np.int64]: ...

class TransitionBuffer(ArrayBuffer):
    def __init__(
        self,
        capacity: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        sampler: Sampler | None = None,
        schema: Mapping[str, Any] | None = None,
        max_uses: int | None = None,
        seed: int | None = None,
        capacity_bytes: int | None = None,
        compress: Collection[str | tuple[str, ...]] = (),
        storage_dir: str | PathLike[str] | None = None,
    ) -> None: ...
    @property
    def n_step(self) -> int: ...
    @property
    def gamma(self) -> float: ...
    @property
    def frame_stack(self) -> int: ...
    def add(
        self,
        row: Mapping[str, Any],
        *,
        priority: SupportsFloat | None = None,
        stream: SupportsIndex = 0,
    ) -> int: ...
    def extend(
        self,
        columns: Any,
        *,
        priorities: ArrayLike | None = None,
        stream: ArrayLike = 0,
    ) -> NDArray[np.int64]: ...

    # It only raises TypeError, so no call passes a type checker.
    def sample_groups(self, count: Never) -> Never: ...  # type: ignore[override]

BUFFERS: dict[str, type[ArrayBuffer]]
