"""The bare loop, fed by a thread that loads as many batches ahead as the runner does."""

from collections.abc import Iterable, Iterator
from queue import Queue
from threading import Thread

from torch import nn

from bench.runner.loops import bare
from bench.runner.workload import Batch

PREFETCH = 2


def train(model: nn.Module, loader: Iterable[Batch]) -> tuple[float, float]:
    return bare.train(model, _prefetched(loader))


def _prefetched(loader: Iterable[Batch]) -> Iterator[Batch]:
    """The thread starts with the first batch, so nothing is loaded before the clock runs."""
    ready: Queue[Batch | None] = Queue(PREFETCH)

    def load() -> None:
        try:
            for batch in loader:
                ready.put(batch)
        finally:
            ready.put(None)

    thread = Thread(target=load, daemon=True)
    thread.start()
    while (batch := ready.get()) is not None:
        yield batch
    thread.join()
