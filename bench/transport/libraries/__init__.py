"""One module for each library, with two async context managers.

`sender(address, payload)` yields `Sending`, and `receiver(payload)` yields `Receiving`. Both make
one library call for each message. A blocking library simply never awaits.
"""

from collections.abc import Awaitable, Callable
from typing import Any

# Send each of these messages; push out whatever is still held back.
Sending = tuple[Callable[[list[Any]], Awaitable[None]], Callable[[], Awaitable[None]]]
# The address that was bound; receive this many messages.
Receiving = tuple[str, Callable[[int], Awaitable[list[Any]]]]


async def nothing_to_flush() -> None:
    """For a library that goes on sending by itself."""
