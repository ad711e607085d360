"""One module for each library, made of async context managers.

`sender(address, payload)` yields `Sending`, and `receiver(payload)` yields `Receiving`. Both make
one library call for each message. A blocking library simply never awaits.

For round trips, `dial(address)` yields `Duplex`, and `listen()` yields `Listening`.
"""

from collections.abc import Awaitable, Callable
from typing import Any

# Send each of these messages; push out whatever is still held back.
Sending = tuple[Callable[[list[Any]], Awaitable[None]], Callable[[], Awaitable[None]]]
# The address that was bound; receive this many messages.
Receiving = tuple[Any, Callable[[int], Awaitable[list[Any]]]]
# Send one message; receive one.
Duplex = tuple[Callable[[bytes], Awaitable[object]], Callable[[], Awaitable[bytes]]]
# The address that was bound; wait for the one who dials it.
Listening = tuple[str, Callable[[], Awaitable[Duplex]]]


async def nothing_to_flush() -> None:
    """For a library that goes on sending by itself."""
