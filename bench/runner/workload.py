"""The model, data and loaders that every loop trains with."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

Batch = Sequence[Tensor]

INPUTS = 32
IO_SECONDS = 1e-3


def make_model(width: int) -> nn.Module:
    torch.manual_seed(0)
    hidden = [nn.Linear(INPUTS, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, 1))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=1e-3)


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch
    return nn.functional.mse_loss(model(inputs), targets)


def mean_over_ranks(total: float, rows: int) -> float:
    sums = torch.tensor([total, rows], dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(sums)
    return float(sums[0] / sums[1])


def make_loader(kind: str, steps: int, rows: int) -> Any:
    """Return this rank's loader of `steps` batches, which are the same for every `kind`."""
    seed = 1 + (dist.get_rank() if dist.is_initialized() else 0)
    inputs = torch.randn(steps * rows, INPUTS, generator=torch.Generator().manual_seed(seed))
    targets = inputs.sin().sum(dim=1, keepdim=True)
    if kind == "dataloader":
        return DataLoader(TensorDataset(inputs, targets), batch_size=rows)
    if kind == "dataset":
        return DataLoader(OwnDataset(inputs, targets), batch_size=rows)
    batches: list[Batch] = list(zip(inputs.chunk(steps), targets.chunk(steps), strict=True))
    return batches if kind == "list" else {"io": WaitsOnIO, "async": Awaited}[kind](batches)


class OwnDataset(TensorDataset):
    """For all that the runner knows, this reads from a disk, so it gets a thread."""


class WaitsOnIO:
    """Blocks before each batch, as a read from a disk or a socket does."""

    def __init__(self, batches: list[Batch]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._batches:
            time.sleep(IO_SECONDS)
            yield batch


class Awaited:
    """Passes through the event loop before each batch."""

    def __init__(self, batches: list[Batch]) -> None:
        self._batches = batches

    async def __aiter__(self) -> AsyncIterator[Batch]:
        for batch in self._batches:
            await asyncio.sleep(0)
            yield batch
