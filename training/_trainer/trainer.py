"""The public `Trainer`, which only checks and holds its arguments."""

import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from training._errors import SetupError, SetupTypeError, unknown, whole_number
from training._metrics.base import Outputs
from training._trainer.devices import usable_device
from training._trainer.sharding import check_sharding

_PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Trainer:
    """A model, and how to take one step with it.

    Args:
        model: plain, compiled, in `DistributedDataParallel`, in both, or under `fully_shard`.
        optimizer: minimises the step's `"loss"`. With `None`, the step does its own optimising, as
            it must with several optimizers, or with one that needs a closure (`LBFGS`).
        step: `step(model, batch)` returns a mapping of outputs, which the metrics read. Given an
            optimizer, leave `zero_grad` and `backward` out of it.
        scheduler: `ReduceLROnPlateau` is given this epoch's value of the runner's `best` metric.
        scheduler_every: whether the scheduler steps after each `"epoch"` or each `"step"`. A
            `OneCycleLR` that steps by epoch, and plans twice the run's epochs or more, gets a
            warning.
        clip_grad_norm: the largest Euclidean norm of all gradients together.
        eval_grad: keep autograd on during evaluation, as forces need.
        device: where the model goes now, and each batch's tensors before its step. Batches keep
            their types. Under torchrun, `"cuda"` is the rank's own GPU. By default nothing moves.
        accumulate: how many batches make one update, on each rank. Above 1, each weighs as many
            rows as it has, or as the step's `"rows"` output says, so they equal one big batch.
            It needs an optimizer.
        precision: autocast the step to `"bf16"`, or to `"fp16"`. That also scales the loss, and
            needs an optimizer and float32 weights.

    Raises:
        SetupError: the arguments do not fit together, or the runner could not drive them.

    Example::

        import torch
        from training import Trainer

        def step(model, batch):
            x, y = batch
            logits = model(x)
            return {"loss": torch.nn.functional.cross_entropy(logits, y), "logits": logits}

        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        trainer = Trainer(model, optimizer, step, clip_grad_norm=1.0, accumulate=4)
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        step: Callable[[Any, Any], Outputs],
        *,
        scheduler: LRScheduler | None = None,
        scheduler_every: Literal["epoch", "step"] = "epoch",
        clip_grad_norm: float | None = None,
        eval_grad: bool = False,
        device: str | torch.device | None = None,
        accumulate: int = 1,
        precision: Literal["bf16", "fp16"] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise SetupTypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
        if optimizer is not None:
            _check_optimizer(optimizer)
        check_sharding(model, optimizer)
        if not callable(step):
            raise SetupTypeError(f"step must be a function of (model, batch), not {step!r}.")
        if scheduler_every not in ("epoch", "step"):
            raise unknown("scheduler_every", scheduler_every, ("epoch", "step"))
        if scheduler is not None:
            _check_scheduler(scheduler, scheduler_every)
        if clip_grad_norm is not None and not clip_grad_norm > 0:
            raise SetupError(f"clip_grad_norm must be positive or None, not {clip_grad_norm!r}.")
        if clip_grad_norm is not None and optimizer is None:
            raise SetupError("clip_grad_norm needs an optimizer. Without one, clip in the step.")
        if precision not in tuple(_PRECISIONS):
            raise unknown("precision", precision, _PRECISIONS)
        self._accumulate = whole_number("accumulate", accumulate, least=1)
        if optimizer is None and (self._accumulate > 1 or precision == "fp16"):
            asked = 'precision="fp16"' if precision == "fp16" else "accumulate"
            raise SetupError(f"{asked} needs an optimizer, since the Trainer has to call backward.")
        if optimizer is not None and precision == "fp16":
            _check_full_precision(optimizer)
        self.model = model
        self.optimizer = optimizer
        self.scheduler = scheduler
        self._step = step
        self._scheduler_every = scheduler_every
        self._clip_grad_norm = clip_grad_norm
        self._eval_grad = eval_grad
        self._autocast_dtype = _PRECISIONS[precision]
        self._device = None if device is None else usable_device(device)
        if self._device is not None:
            model.to(self._device)
            if optimizer is not None and optimizer.state:  # Loading puts it beside the parameters.
                optimizer.load_state_dict(optimizer.state_dict())
        # It outlasts a run, as the optimizer does.
        self._scaler: torch.amp.GradScaler | None = None


def _check_optimizer(optimizer: Optimizer) -> None:
    kind = type(optimizer).__name__
    if not all(hasattr(optimizer, name) for name in ("param_groups", "step", "zero_grad")):
        raise SetupTypeError(f"optimizer must be a torch optimizer or None, not a {kind}.")
    if needed := _first_needed(optimizer):
        raise SetupError(
            f"{kind} needs a {needed}, which the Trainer does not give. Pass optimizer=None, "
            f"call optimizer.step({needed}) in the step while model.training, "
            "and register the optimizer in the runner's state= to resume it."
        )


def _check_scheduler(scheduler: LRScheduler, every: str) -> None:
    kind = type(scheduler).__name__
    if not callable(getattr(scheduler, "step", None)):
        raise SetupTypeError(f"scheduler must have a step() method, which a {kind} lacks.")
    if isinstance(scheduler, ReduceLROnPlateau):
        if every == "step":
            raise SetupError('ReduceLROnPlateau follows a metric: use scheduler_every="epoch".')
    elif needed := _first_needed(scheduler):
        raise SetupError(
            f"{kind}.step needs {needed!r}, which the Trainer does not give. Call it from the "
            "runner's after_epoch or after_step instead, and register it in state= to resume it."
        )


def _first_needed(stepped: Any) -> str | None:
    """Return the name of an argument that `stepped.step` cannot do without."""
    # A scheduler replaces its optimizer's bound method with a function whose signature has `self`.
    for name, parameter in inspect.signature(stepped.step).parameters.items():
        is_many = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name != "self" and parameter.default is parameter.empty and not is_many:
            return name
    return None


def _check_full_precision(optimizer: Optimizer) -> None:
    dtypes = {
        p.dtype for group in optimizer.param_groups for p in group["params"] if p.requires_grad
    }
    if half := dtypes & {torch.float16, torch.bfloat16}:
        raise SetupError(
            f'precision="fp16" cannot unscale the gradients of {half.pop()} weights. '
            "Call model.float() before you make the optimizer."
        )
