from typing import Any

import numpy as np
from numpy.typing import NDArray

class SlotFormatError(ValueError):
    line: int
    slot: str | None
    cause: str
    def __init__(self, line: int, slot: str | None, cause: str) -> None: ...

class LineScanner:
    def __init__(self, names: tuple[str, ...], is_float: tuple[bool, ...], limit: int) -> None: ...
    @property
    def rows(self) -> int: ...
    def feed(self, data: bytes | bytearray | memoryview) -> None: ...
    def take(self) -> list[tuple[NDArray[Any], NDArray[np.int64]]]: ...
