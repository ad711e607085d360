"""A network of its own for Reverb, which listens on every interface.

TensorFlow would also look for a cloud's metadata server.
"""

import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from bench.harness import NotMeasured, Process, Program


@contextmanager
def isolated(entry: str, params: dict[str, Any]) -> Iterator[Callable[[float], Any]]:
    """Run a contender, and all that it starts, in a new network namespace with only `lo`."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    script = 'ip link set lo up && exec "$@"'
    prefix = ["env", "NO_GCE_CHECK=true", *unshare, "sh", "-c", script, "sh"]
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True, check=False)
    if trial.returncode:
        raise NotMeasured(f"cannot make a network namespace: {trial.stderr.strip()}")
    with Process(Program(entry, params, prefix=prefix)) as process:
        process.answer()
        yield lambda seconds: process.call("__call__", seconds=seconds)


def require_isolation() -> None:
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"] or os.environ.get("NO_GCE_CHECK") != "true":
        raise NotMeasured("Reverb runs only with NO_GCE_CHECK=true, in a network with just lo")
