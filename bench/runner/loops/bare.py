"""The loop that a user would write by hand."""

from collections.abc import Iterable
from time import perf_counter

import torch.distributed as dist
from torch import nn

from bench.runner.workload import Batch, loss_of, make_optimizer, mean_over_ranks


def train(model: nn.Module, loader: Iterable[Batch]) -> tuple[float, float]:
    optimizer = make_optimizer(model)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    start, total, rows = perf_counter(), 0.0, 0
    for batch in loader:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        total += loss.item() * len(batch[0])
        rows += len(batch[0])
    return mean_over_ranks(total, rows), perf_counter() - start
