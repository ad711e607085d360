from collections.abc import Mapping
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rbcore._buffer import Buffer
from rbcore._samplers.base import Sampler

class ReplayBuffer(Buffer):
    def __init__(
        self,
        capacity: int,
        *,
        sampler: Sampler | None = None,
        schema: Mapping[str, Any] | None = None,
        max_uses: int | None = None,
        seed: int | None = None,
    ) -> None: ...
    def add(self, row: Mapping[str, Any], *, priority: SupportsFloat | None = None) -> int: ...
    def extend(
        self, columns: Mapping[str, Any], *, priorities: ArrayLike | None = None
    ) -> NDArray[np.int64]: ...
    def _requeue(self) -> bool: ...
