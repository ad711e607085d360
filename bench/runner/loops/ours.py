"""`training.EpochRunner` with its default settings, and no display."""

import asyncio
from time import perf_counter
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

import training
from bench.runner.workload import Batch, loss_of, make_optimizer


def train(model: nn.Module, loader: Any) -> tuple[float, float]:
    return asyncio.run(_timed(model, loader))


async def _timed(model: nn.Module, loader: Any) -> tuple[float, float]:
    """On many ranks, meeting and parting are not timed, as DDP's set-up is not."""
    times: list[float] = []

    def step(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        if not times:
            times.append(perf_counter())
        return {"loss": loss_of(model, batch)}

    runner = training.EpochRunner(
        training.Trainer(model, make_optimizer(model), step),
        {"train": loader},
        training.ErrorRecorder([training.Mean("loss", "loss")]),
        epochs=1,
        progress=False,
        after_epoch=lambda _: times.append(perf_counter()),
    )
    start = perf_counter()
    loss = (await runner.run()).history[0]["train_loss"]
    assert loss is not None
    return loss, times[1] - times[0] if dist.is_initialized() else perf_counter() - start
