"""`training.EpochRunner` with its default settings, and no display."""

import asyncio
from time import perf_counter
from typing import Any

from torch import nn

import training
from bench.runner.workload import loss_of, make_optimizer


def train(model: nn.Module, loader: Any) -> tuple[float, float]:
    trainer = training.Trainer(
        model, make_optimizer(model), lambda model, batch: {"loss": loss_of(model, batch)}
    )
    recorder = training.ErrorRecorder([training.Mean("loss", "loss")])
    runner = training.EpochRunner(trainer, {"train": loader}, recorder, epochs=1, progress=False)
    return asyncio.run(_timed(runner))


async def _timed(runner: training.EpochRunner) -> tuple[float, float]:
    start = perf_counter()
    result = await runner.run()
    seconds = perf_counter() - start
    loss = result.history[0]["train_loss"]
    assert loss is not None
    return loss, seconds
