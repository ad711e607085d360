"""Ray's `put` and `get`, of tensors, or of NumPy arrays, which actors read without a copy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

import numpy as np

from bench.pipeline.isolation import started_ray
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
def one_host(size: int, actors: int, as_arrays: bool) -> Iterator[Callable[[float], float]]:
    state = state_of(size, is_random=True)
    with started_ray(max(4 * size, 1 << 27)) as ray:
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
