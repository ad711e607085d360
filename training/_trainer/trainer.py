"""One step of training or evaluation, which either succeeds or leaves the model as it was."""

import contextlib
import copy
import dataclasses
import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from training._errors import NonFiniteError, SetupError, SetupTypeError, unknown
from training._metrics.base import Outputs, as_floats, output
from training._ranks import Ranks, StepVote
from training._trainer.sharding import check_sharding

StepOutcome = Outputs | Exception
"""A step's outputs, or a failure that may be skipped. One that may not is raised."""


class Trainer:
    """A model, and how to take one step with it.

    Args:
        optimizer: minimises the step's `"loss"`. With `None`, the step does its own optimising.
        step: `step(model, batch)` returns a mapping of outputs, which the metrics read.
        scheduler: `ReduceLROnPlateau` is given this epoch's value of the runner's `best` metric.
        scheduler_every: whether the scheduler steps after each `"epoch"` or each `"step"`.
        clip_grad_norm: the largest Euclidean norm of all gradients together.
        eval_grad: keep autograd on during evaluation, as forces need.
        device: where the model goes now, and each batch before its step. Under torchrun, `"cuda"`
            is the rank's own GPU. By default nothing is moved.

    Raises:
        SetupError: the arguments do not fit together.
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
    ) -> None:
        if not isinstance(model, nn.Module):
            raise SetupTypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
        check_sharding(model, optimizer)
        if optimizer is not None:
            _check_optimizer(optimizer)
        if not callable(step):
            raise SetupTypeError(f"step must be a function of (model, batch), not {step!r}.")
        if scheduler_every not in ("epoch", "step"):
            raise unknown("scheduler_every", scheduler_every, ("epoch", "step"))
        if isinstance(scheduler, ReduceLROnPlateau) and scheduler_every == "step":
            raise SetupError('ReduceLROnPlateau follows a metric: use scheduler_every="epoch".')
        if clip_grad_norm is not None and not clip_grad_norm > 0:
            raise SetupError(f"clip_grad_norm must be positive or None, not {clip_grad_norm!r}.")
        if clip_grad_norm is not None and optimizer is None:
            raise SetupError("clip_grad_norm needs an optimizer. Without one, clip in the step.")
        self.model = model
        self.optimizer = optimizer
        self.scheduler = scheduler
        self._step = step
        self._scheduler_every = scheduler_every
        self._clip_grad_norm = clip_grad_norm
        self._eval_grad = eval_grad
        self._device = None if device is None else _usable_device(device)
        if self._device is not None:
            model.to(self._device)
            if optimizer is not None and optimizer.state:  # Loading puts it beside the parameters.
                optimizer.load_state_dict(optimizer.state_dict())


class Stepper:
    """What a run does with a `Trainer`, which shows its users none of this."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    @property
    def module(self) -> nn.Module:
        """The model without a DDP wrapper."""
        model = self.trainer.model
        return model.module if isinstance(model, DistributedDataParallel) else model

    @property
    def gpu(self) -> torch.device | None:
        return next((p.device for p in self.trainer.model.parameters() if p.is_cuda), None)

    @property
    def schedules_by_epoch(self) -> bool:
        return self.trainer._scheduler_every == "epoch"

    @property
    def learning_rate(self) -> float | None:
        optimizer = self.trainer.optimizer or getattr(self.trainer.scheduler, "optimizer", None)
        rate = None if optimizer is None else optimizer.param_groups[0].get("lr")
        return None if rate is None else float(rate)

    def check_for_many_ranks(self) -> None:
        model = self.trainer.model
        check_sharding(model, self.trainer.optimizer)
        if self.trainer.optimizer is None and any(p.requires_grad for p in model.parameters()):
            raise SetupError(
                "with optimizer=None, the ranks' models would drift apart. Give the Trainer the "
                "optimizer, or use one rank. To evaluate only, call model.requires_grad_(False)."
            )
        if isinstance(model, DistributedDataParallel) and model.static_graph:
            raise SetupError("DDP's static_graph hangs on uneven steps. Pass the plain model.")

    @contextlib.contextmanager
    def steps(self, ranks: Ranks, *, train: bool) -> Iterator["Steps"]:
        """Set the modes for one pass over a loader, on this thread, and give its steps."""
        trainer, model = self.trainer, self.trainer.model
        model.train(train)
        ranks.align_buffers(model)
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.set_grad_enabled(train or trainer._eval_grad))
            if isinstance(model, DistributedDataParallel):
                # `ranks` does the wrapper's work, in a way that survives a missing or failed step.
                modes.enter_context(model.no_sync())
                model.require_forward_param_sync = False
            yield _TrainingSteps(trainer, ranks) if train else Steps(trainer)

    def end_epoch(self, watched: float | None) -> None:
        """Step the scheduler. `watched` is the epoch's value of the runner's `best` metric."""
        scheduler = self.trainer.scheduler
        if isinstance(scheduler, ReduceLROnPlateau):
            if watched is not None:
                scheduler.step(watched)
        elif scheduler is not None and self.schedules_by_epoch:
            scheduler.step()


class Steps:
    """The steps of one pass that leaves the model alone. Each is attempted, then kept or undone."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def place(self, batch: Any) -> Any:
        device = self._trainer._device
        return batch if device is None else _to_device(batch, device)

    def attempt(self, batch: Any) -> StepOutcome:
        try:
            outputs = self._trainer._step(self._trainer.model, batch)
        except Exception as error:
            return error
        if not isinstance(outputs, Mapping):
            raise SetupError(
                f'the step returned {type(outputs).__name__}. Return a dict: {{"loss": loss}}.'
            )
        if "loss" in outputs and not math.isfinite(loss := _loss_value(outputs["loss"])):
            return NonFiniteError(f"the loss is {loss}. Check the batch and the learning rate.")
        return outputs

    def keep(self, vote: StepVote) -> None:
        """Let the step reach the model."""

    def undo(self) -> None:
        """Leave the model as it was before the step."""


class _TrainingSteps(Steps):
    def __init__(self, trainer: Trainer, ranks: Ranks) -> None:
        super().__init__(trainer)
        self._ranks = ranks
        self._optimizer = trainer.optimizer
        self._buffers = _BufferBackup(trainer.model)
        self._norm = 0.0
        self._pending = False

    def attempt(self, batch: Any) -> StepOutcome:
        if self._optimizer is None:
            return super().attempt(batch)
        self._pending = True
        self._buffers.save()
        self._optimizer.zero_grad()
        outcome = super().attempt(batch)
        if isinstance(outcome, Exception):
            return outcome
        _loss_to_minimise(outcome).backward()  # type: ignore[no-untyped-call]
        gradients = _gradients(self._optimizer)
        if self._ranks.size > 1 and any(gradient.is_sparse for gradient in gradients):
            raise SetupError("ranks cannot average sparse gradients. Use sparse=False.")
        self._norm = _total_norm(gradients)
        if not math.isfinite(self._norm):
            return NonFiniteError(
                f"the gradients' norm is {self._norm}, though the loss is finite. "
                "torch.autograd.set_detect_anomaly(True) finds the operation."
            )
        return outcome

    def keep(self, vote: StepVote) -> None:
        trainer = self._trainer
        self._pending = False
        self._ranks.copy_buffers(trainer.model, vote)
        if self._optimizer is not None:
            self._optimize(self._optimizer, vote)
        if trainer.scheduler is not None and trainer._scheduler_every == "step":
            trainer.scheduler.step()

    def undo(self) -> None:
        if self._pending and self._optimizer is not None:
            self._pending = False
            self._buffers.restore()
            self._optimizer.zero_grad()

    def _optimize(self, optimizer: Optimizer, vote: StepVote) -> None:
        limit = self._trainer._clip_grad_norm
        if self._ranks.size > 1:
            self._ranks.average_gradients(_parameters(optimizer), vote)
            if limit is not None:
                self._norm = _total_norm(_gradients(optimizer))
        if limit is not None and self._norm > limit:
            with torch.no_grad():
                torch._foreach_mul_(_gradients(optimizer), limit / (self._norm + 1e-6))
        optimizer.step()


class _BufferBackup:
    """A model's buffers before a step: one NaN batch would poison its running statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [module._buffers for module in model.modules() if module._buffers]
        self._saved: list[tuple[dict[str, Tensor | None], str, Tensor, Tensor]] = []

    def save(self) -> None:
        self._saved = [
            (table, name, buffer, buffer.detach().clone())
            for table in self._tables
            for name, buffer in table.items()
            if buffer is not None and not isinstance(buffer, nn.UninitializedBuffer)
        ]

    def restore(self) -> None:
        for table, name, buffer, before in self._saved:
            # The step may have replaced the buffer as well as written to it.
            table[name] = buffer
            if not torch.equal(buffer, before):  # An expanded constant cannot be written to.
                buffer.detach().copy_(before)


def _check_optimizer(optimizer: Optimizer) -> None:
    kind = type(optimizer)
    if not hasattr(optimizer, "param_groups"):
        raise SetupTypeError(f"optimizer must be a torch optimizer or None, not a {kind.__name__}.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise SetupError(
            f"{kind.__name__} needs a closure, which the Trainer does not give. Pass "
            "optimizer=None, call optimizer.step(closure) in the step while model.training, "
            "and register the optimizer in the runner's state= to resume it."
        )


def _loss_value(loss: Any) -> float:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.item()
    return float(as_floats(loss).sum())


def _loss_to_minimise(outputs: Outputs) -> Tensor:
    loss = output(outputs, "loss")
    if not isinstance(loss, Tensor):
        raise SetupError(f'"loss" is a {type(loss).__name__}. Return the tensor itself.')
    if loss.numel() != 1:
        raise SetupError(f'"loss" has shape {tuple(loss.shape)}. Return one number: its mean.')
    return loss


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [p.grad for p in _parameters(optimizer) if p.grad is not None]


@torch.no_grad()
def _total_norm(gradients: list[Tensor]) -> float:
    if not gradients:
        return 0.0
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    # nn.utils.get_total_norm gives the same, but spends longer in Python than a small step's sums.
    norms = torch._foreach_norm(dense)
    device = norms[0].device
    norm = math.hypot(
        *torch.stack([n if n.device == device else n.to(device) for n in norms]).tolist()
    )
    if math.isinf(norm):  # The squares of finite gradients may overflow their own dtype.
        norm = math.hypot(*(g.abs().cpu().double().norm().item() for g in dense))
    return norm


def _usable_device(name: str | torch.device) -> torch.device:
    """Return the device called `name`, or refuse it. Under torchrun, "cuda" is the rank's own."""
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        return torch.empty(0, device=device).device
    except Exception as error:  # Each kind of missing device has an error class of its own.
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise SetupError(
            f'device {str(name)!r} cannot be used: {cause}. Choose another, such as "cpu".'
        ) from error


def _to_device(value: Any, device: torch.device) -> Any:
    """Return `value` with its tensors on `device`, in copies of their containers."""
    if callable(move := getattr(value, "to", None)):
        return move(device)
    if isinstance(value, list | tuple):
        parts = [_to_device(part, device) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, dict):
        moved = _with_moved_attributes(value, list(getattr(value, "__dict__", ())), device)
        for key, part in value.items():
            moved[key] = _to_device(part, device)
        return moved
    if isinstance(value, Mapping):
        return {key: _to_device(part, device) for key, part in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _with_moved_attributes(value, [f.name for f in dataclasses.fields(value)], device)
    return value


def _with_moved_attributes(value: Any, names: list[str], device: torch.device) -> Any:
    moved = copy.copy(value)
    for name in names:
        object.__setattr__(moved, name, _to_device(getattr(value, name), device))  # Even if frozen.
    return moved
