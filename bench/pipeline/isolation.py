"""A network of its own for Reverb, which listens on every interface, and for Ray.

TensorFlow and Ray would also look for a cloud's metadata server.
"""

import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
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


@contextmanager
def started_ray(store_bytes: int, cpus: int | None = None) -> Iterator[Any]:
    """By default Ray contacts outside addresses. Read its source before changing its pin."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise NotMeasured("Ray runs only in a network with just lo")
    with tempfile.TemporaryDirectory() as home:
        # Without this file it asks cloud metadata services.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"
        )
        import ray

        ray.init(
            address="local",
            include_dashboard=False,
            resources={"TPU": 0},
            num_cpus=cpus,
            object_store_memory=store_bytes,
            _temp_dir=home,
        )
        try:
            yield ray
        finally:
            ray.shutdown()
