"""One module for each library, with a class for each kind of buffer, built full from `Rows`."""

from collections.abc import Callable
from typing import Any, Protocol

from bench.replay.rows import Columns


class Buffer(Protocol):
    def sampler(self, batch_size: int) -> Callable[[], Any]:
        """Return the library's own call with its arguments bound, so that only it is timed."""

    def columns(self, batch: Any) -> Columns:
        """Convert what that call returned, for checking. This is not timed."""
