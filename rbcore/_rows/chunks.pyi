from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat, SupportsIndex

from numpy.typing import ArrayLike, NDArray

from rbcore._rows.schema import Rows

class ChunkBuilder:
    def __init__(
        self,
        description: Mapping[str, Any],
        draft: Callable[[tuple[int, int]], NDArray[Any] | None] | None = None,
    ) -> None: ...
    def __len__(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def row_bytes(self) -> int: ...
    def add(
        self,
        row: Mapping[str, Any],
        priority: SupportsFloat | None = None,
        stream: SupportsIndex | None = None,
    ) -> int: ...
    def prepare(
        self,
        columns: Mapping[str, Any],
        priorities: ArrayLike | None = None,
        stream: ArrayLike | None = None,
    ) -> Rows: ...
    def extend(self, rows: Rows, start: int, stop: int) -> int: ...
    def end_within(self, rows: Rows, start: int, stop: int, room: int) -> int: ...
    @property
    def has_variable(self) -> bool: ...
    def take(self) -> list[NDArray[Any]]: ...
