"""A network of its own for Reverb, which listens on every interface, and for Ray.

TensorFlow and Ray would also look for a cloud's metadata server.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from bench.harness import NotMeasured, Process, Program, network


@contextmanager
def isolated(entry: str, params: dict[str, Any]) -> Iterator[Callable[[float], Any]]:
    """Run a contender, and all that it starts, in a new network namespace with only `lo`.

    Unlike `Program.own_network`, this never falls back to the host's network.
    """
    if obstacle := network.obstacle():
        raise NotMeasured(obstacle)
    prefix = ["env", "NO_GCE_CHECK=true", *network.PREFIX]
    with Process(Program(entry, params, prefix=prefix)) as process:
        process.answer()
        yield lambda seconds: process.call("__call__", seconds=seconds)


def require_isolation() -> None:
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"] or os.environ.get("NO_GCE_CHECK") != "true":
        raise NotMeasured("Reverb runs only with NO_GCE_CHECK=true, in a network with just lo")
