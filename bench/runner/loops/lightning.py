"""Lightning in `barebones` mode, which switches off all that could slow a step."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

import lightning  # type: ignore[import-not-found]
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.runner.workload import Batch, loss_of, make_optimizer, mean_over_ranks


class Module(lightning.LightningModule):  # type: ignore[misc]
    """Adds up the loss by hand, as `barebones` has no `log`. Set-up is not timed."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.total, self.rows = 0.0, 0

    def configure_optimizers(self) -> Optimizer:
        return make_optimizer(self.model)

    def on_train_epoch_start(self) -> None:
        self.start = perf_counter()

    def training_step(self, batch: Batch) -> Tensor:
        loss = loss_of(self.model, batch)
        self.total += loss.item() * len(batch[0])
        self.rows += len(batch[0])
        return loss

    def on_train_epoch_end(self) -> None:
        self.seconds = perf_counter() - self.start


class OneLoader:
    """Hides a list, which Lightning would take for several loaders."""

    def __init__(self, batches: list[Batch]) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches)


def train(model: nn.Module, loader: Any) -> tuple[float, float]:
    module = Module(model)
    ranks = {"strategy": "ddp", "devices": 2} if dist.is_initialized() else {}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True, **ranks)
    trainer.fit(module, OneLoader(loader) if isinstance(loader, list) else loader)
    return mean_over_ranks(module.total, module.rows), module.seconds
