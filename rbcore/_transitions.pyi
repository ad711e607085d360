from collections.abc import Mapping
from typing import Any, Never, SupportsFloat, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rbcore._buffer import Buffer
from rbcore._samplers.base import Sampler

class TransitionBuffer(Buffer):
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
        columns: Mapping[str, Any],
        *,
        priorities: ArrayLike | None = None,
        stream: ArrayLike = 0,
    ) -> NDArray[np.int64]: ...

    # These only raise TypeError, so no call passes a type checker.
    def sample_windows(self, batch_size: Never) -> Never: ...  # type: ignore[override]
    def sample_groups(self, count: Never) -> Never: ...  # type: ignore[override]
