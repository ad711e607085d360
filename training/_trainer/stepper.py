"""What a run does with a `Trainer`, which shows its users none of this."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from training._errors import SetupError
from training._ranks import Ranks
from training._trainer.sharding import check_sharding, is_sharded, reshard
from training._trainer.steps import Steps
from training._trainer.trainer import Trainer
from training._trainer.updates import TrainingSteps
from training._trainer.wrappers import ddp_around, innermost, plain_name

# Layers whose running statistics stay as they are. A run that leaves its model in eval mode has
# wiped out the sign of that, so the next one has to remember it.
_held_in_eval: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Stepper:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    @property
    def module(self) -> nn.Module:
        """The model without its wrappers."""
        return innermost(self.trainer.model)

    @property
    def device(self) -> torch.device:
        devices = (p.device for p in self.trainer.model.parameters() if not p.is_cpu)
        return next(devices, self.trainer._device or torch.device("cpu"))

    @property
    def gpu(self) -> torch.device | None:
        return device if (device := self.device).type == "cuda" else None

    @property
    def pins_batches(self) -> bool:
        return self.trainer._device is not None and self.trainer._device.type == "cuda"

    @property
    def accumulate(self) -> int:
        return self.trainer._accumulate

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        trainer = self.trainer
        if trainer._scaler is None and trainer._autocast_dtype is torch.float16:
            trainer._scaler = torch.amp.GradScaler(self.device.type)
        return trainer._scaler

    @property
    def schedules_by_epoch(self) -> bool:
        return self.trainer._scheduler_every == "epoch"

    def common_to_ranks(self) -> dict[str, object]:
        trainer = self.trainer
        return {
            "accumulate": trainer._accumulate,
            "precision": trainer._autocast_dtype,
            "use of fully_shard": is_sharded(trainer.model),
        }

    def begin(self, ranks: Ranks, *, trains: bool) -> None:
        """Refuse what these ranks cannot keep in step, and note which layers are frozen."""
        trainer, model = self.trainer, self.trainer.model
        check_sharding(model, trainer.optimizer)
        if ranks.size > 1:
            learns = trains and any(p.requires_grad for p in model.parameters())
            if trainer.optimizer is None and learns:
                raise SetupError(
                    "with optimizer=None, the ranks' models would drift apart. Give the Trainer "
                    "the optimizer, or use one rank. To evaluate only, call runner.evaluate()."
                )
            if (ddp := ddp_around(model)) and ddp.static_graph:
                raise SetupError("DDP's static_graph hangs on uneven steps. Pass the plain model.")
        if trains:
            is_shown = self.module.training
            _held_in_eval.difference_update(m for m in model.modules() if is_shown or m.training)
            _held_in_eval.update(_frozen_statistics(self.module) if is_shown else ())

    @contextlib.contextmanager
    def steps(self, ranks: Ranks, *, train: bool) -> Iterator[Steps]:
        """Set the modes for one pass over a loader, on this thread, and give its steps."""
        trainer, model = self.trainer, self.trainer.model
        self.switch_optimizer(train=train)
        model.train(train)
        for module in filter(_held_in_eval.__contains__, model.modules()):
            module.eval()
        ranks.align_buffers(model)
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.set_grad_enabled(train or trainer._eval_grad))
            if ddp := ddp_around(model):
                # `ranks` does the wrapper's work, in a way that survives a missing or failed step.
                modes.enter_context(ddp.no_sync())
                ddp.require_forward_param_sync = False
            if is_sharded(model):
                modes.callback(reshard, model)
            if train:
                yield TrainingSteps(trainer, self.device, ranks, self.scaler)
            else:
                yield Steps(trainer, self.device)

    def switch_optimizer(self, *, train: bool) -> None:
        """A schedule-free optimizer has other weights for evaluating than for training."""
        optimizer = self.trainer.optimizer
        if all(callable(getattr(optimizer, name, None)) for name in ("train", "eval")):
            getattr(optimizer, "train" if train else "eval")()

    def in_eval_mode(self) -> list[str]:
        return [plain_name(name) for name, m in self.module.named_modules() if not m.training]

    def set_modes(self, in_eval_mode: list[str]) -> None:
        """Put back what `in_eval_mode` gave, which a callback may have changed within the pass."""
        names = set(in_eval_mode)
        _set_modes({m: plain_name(name) not in names for name, m in self.module.named_modules()})

    @contextlib.contextmanager
    def keeping_modes(self) -> Iterator[None]:
        modes = {module: module.training for module in self.trainer.model.modules()}
        try:
            yield
        finally:
            _set_modes(modes)

    def end_epoch(self, watched: float | None) -> None:
        """Step the scheduler. `watched` is the epoch's value of the runner's `best` metric."""
        scheduler = self.trainer.scheduler
        if isinstance(scheduler, ReduceLROnPlateau):
            if watched is not None:
                scheduler.step(watched)
        elif scheduler is not None and self.schedules_by_epoch:
            scheduler.step()


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    for module, mode in modes.items():  # Parents come first.
        if module.training != mode:
            module.train(mode)


def _frozen_statistics(model: nn.Module) -> Iterator[nn.Module]:
    """Give the layers whose running statistics the user has stopped on purpose."""
    for parent in model.modules():
        for layer in parent.children():
            if not layer.training and layer._buffers.get("running_mean") is not None:
                learning = [p.requires_grad for p in layer.parameters()]
                if parent.training or (learning and not any(learning)):
                    yield layer
