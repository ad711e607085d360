"""Ray's `put` and `get`, of tensors, or of NumPy arrays, which its actors read without a copy.

Left to its defaults, Ray contacts outside addresses. Read its source again before changing its pin.
"""

import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from bench.harness import NotMeasured
from bench.weights.model import WARM_UPS, check, checksum, state_of, train


class Actor:
    def __init__(self, size: int) -> None:
        self._state = state_of(size, is_random=False)

    def load(self, arrays: dict[str, Any]) -> float:
        for key, tensor in self._state.items():
            np.copyto(tensor.numpy(), np.asarray(arrays[key]))
        return monotonic()

    def checksum(self) -> int:
        return checksum(self._state)


@contextmanager
def _started(store_bytes: int) -> Iterator[Any]:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise NotMeasured("Ray runs only in a network with just lo")
    with tempfile.TemporaryDirectory() as home:
        # Without this file it asks cloud metadata services.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"
        )
        import ray  # type: ignore[import-not-found]

        ray.init(
            address="local",
            include_dashboard=False,
            resources={"TPU": 0},
            object_store_memory=store_bytes,
            _temp_dir=home,
        )
        try:
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def one_host(size: int, actors: int, as_arrays: bool) -> Iterator[Callable[[float], float]]:
    state = state_of(size, is_random=True)
    with _started(max(4 * size, 1 << 27)) as ray:
        handles = [ray.remote(num_cpus=0)(Actor).remote(size) for _ in range(actors)]

        def run_round(seconds: float) -> float:
            train(state)
            began = monotonic()
            stored = ray.put({k: v.numpy() for k, v in state.items()} if as_arrays else state)
            ended: float = max(ray.get([handle.load.remote(stored) for handle in handles]))
            check(state, ray.get([handle.checksum.remote() for handle in handles]))
            return ended - began

        for _ in range(WARM_UPS):
            run_round(0)
        yield run_round
