"""Calls to a server in another process.

`ours` and `zmq_router` each have two async context managers. `serve(forward, max_size, max_wait)`
yields `Serving`, and `connect(address, callers, sharing)` yields one `Ask` for each caller.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
# From a list of observations to an array with a row for each.
Forward = Callable[[list[Array]], Array]
# The address that was bound; answer this many calls, unless the library does so by itself.
Serving = tuple[str, Callable[[int], None]]
Ask = Callable[[Array], Awaitable[Array]]
