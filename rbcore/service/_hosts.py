"""Which event loops of this process serve which addresses. Blocking such a loop would hang."""

import asyncio

_LOOPBACK = {"tcp://localhost", "tcp://127.0.0.1", "tcp://[::1]"}
_EVERY_INTERFACE = {"tcp://0.0.0.0", "tcp://[::]"}

serving: set[tuple[asyncio.AbstractEventLoop, str]] = set()


def is_served_by_running_loop(address: str) -> bool:
    try:
        running = asyncio.get_running_loop()
    except RuntimeError:
        return False
    return any(loop is running and _leads_to(address, bound) for loop, bound in serving.copy())


def _leads_to(address: str, bound: str) -> bool:
    (host, _, port), (bound_host, _, bound_port) = address.rpartition(":"), bound.rpartition(":")
    both_local = {host, bound_host} <= _LOOPBACK | _EVERY_INTERFACE
    return port == bound_port and (host == bound_host or both_local)
