"""The ways to choose rows, and the one list of them."""

import inspect

from rbcore._samplers.base import Sampler
from rbcore._samplers.heap import MaxHeap, MinHeap
from rbcore._samplers.ordered import Fifo, Lifo
from rbcore._samplers.prioritized import Prioritized
from rbcore._samplers.uniform import Uniform

# By their names in a server's TOML file. A snapshot names a sampler by its class.
SAMPLERS: dict[str, type[Sampler]] = {
    "uniform": Uniform,
    "prioritized": Prioritized,
    "fifo": Fifo,
    "lifo": Lifo,
    "max_heap": MaxHeap,
    "min_heap": MinHeap,
}


def settings_of(sampler: type[Sampler]) -> list[str]:
    """Return the names of a sampler's arguments, each of which is also an attribute of it."""
    return list(inspect.signature(sampler).parameters)
