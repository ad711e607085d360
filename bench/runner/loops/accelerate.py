"""The loop of Accelerate's quick tour. Set-up is not timed."""

from time import perf_counter
from typing import Any

from accelerate import Accelerator  # type: ignore[import-not-found]
from torch import nn

from bench.runner.workload import loss_of, make_optimizer, mean_over_ranks


def train(model: nn.Module, loader: Any) -> tuple[float, float]:
    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, make_optimizer(model), loader)
    start, total, rows = perf_counter(), 0.0, 0
    for batch in loader:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        accelerator.backward(loss)
        optimizer.step()
        total += loss.item() * len(batch[0])
        rows += len(batch[0])
    return mean_over_ranks(total, rows), perf_counter() - start
