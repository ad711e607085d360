"""One step of training or evaluation, which either succeeds or leaves the model as it was."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from training._errors import NonFiniteError, SetupError, unknown
from training._metrics import Outputs, as_floats, output

Step = Callable[[Any], Outputs | Exception]
"""Runs one batch. It returns a failure that may be skipped, and raises one that may not."""


class Trainer:
    """A model, and how to take one step with it.

    Args:
        optimizer: minimises the step's `"loss"`. With `None`, the step does its own optimising.
        step: `step(model, batch)` returns a mapping of outputs, which the metrics read.
        scheduler: `ReduceLROnPlateau` is given this epoch's value of the runner's `best` metric.
        scheduler_interval: whether the scheduler steps after each `"epoch"` or each `"step"`.
        clip_grad_norm: the largest Euclidean norm of all gradients together.
        eval_grad: keep autograd on during evaluation, as forces need.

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
        scheduler_interval: Literal["epoch", "step"] = "epoch",
        clip_grad_norm: float | None = None,
        eval_grad: bool = False,
    ) -> None:
        if not callable(step):
            raise SetupError(f"step must be a function of (model, batch), not {step!r}.")
        if scheduler_interval not in ("epoch", "step"):
            raise unknown("scheduler_interval", scheduler_interval, ("epoch", "step"))
        if isinstance(scheduler, ReduceLROnPlateau) and scheduler_interval == "step":
            raise SetupError('ReduceLROnPlateau follows a metric: use scheduler_interval="epoch".')
        if clip_grad_norm is not None and not clip_grad_norm > 0:
            raise SetupError(f"clip_grad_norm must be positive or None, not {clip_grad_norm!r}.")
        if clip_grad_norm is not None and optimizer is None:
            raise SetupError("clip_grad_norm needs an optimizer. Without one, clip in the step.")
        self.model = model
        self.optimizer = optimizer
        self.scheduler = scheduler
        self._step = step
        self._scheduler_interval = scheduler_interval
        self._clip_grad_norm = clip_grad_norm
        self._eval_grad = eval_grad

    @property
    def _follows_metric(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    @property
    def _learning_rate(self) -> float | None:
        optimizer = self.optimizer or getattr(self.scheduler, "optimizer", None)
        rate = None if optimizer is None else optimizer.param_groups[0].get("lr")
        return None if rate is None else float(rate)

    @contextlib.contextmanager
    def _steps(self, *, train: bool) -> Iterator[Step]:
        """Set the modes for one pass over a loader, on this thread, and give its step."""
        self.model.train(train)
        buffers = _BufferBackup(self.model)
        with torch.set_grad_enabled(train or self._eval_grad):
            yield (lambda batch: self._train(batch, buffers)) if train else self._forward

    def _end_epoch(self, watched: float | None) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            if watched is not None:
                self.scheduler.step(watched)
        elif self.scheduler is not None and self._scheduler_interval == "epoch":
            self.scheduler.step()

    def _forward(self, batch: Any) -> Outputs | Exception:
        try:
            outputs = self._step(self.model, batch)
        except Exception as error:
            return error
        if not isinstance(outputs, Mapping):
            raise SetupError(
                f'the step returned {type(outputs).__name__}. Return a dict: {{"loss": loss}}.'
            )
        if "loss" in outputs and not math.isfinite(loss := _loss_value(outputs["loss"])):
            return NonFiniteError(f"the loss is {loss}. Check the batch and the learning rate.")
        return outputs

    def _train(self, batch: Any, buffers: "_BufferBackup") -> Outputs | Exception:
        if self.optimizer is None:
            outcome = self._forward(batch)
        else:
            outcome = self._optimize(self.optimizer, batch, buffers)
        by_step = self._scheduler_interval == "step"
        if by_step and self.scheduler is not None and not isinstance(outcome, Exception):
            self.scheduler.step()
        return outcome

    def _optimize(
        self, optimizer: Optimizer, batch: Any, buffers: "_BufferBackup"
    ) -> Outputs | Exception:
        buffers.save()
        optimizer.zero_grad()
        outcome = self._forward(batch)
        if not isinstance(outcome, Exception):
            _loss_to_minimise(outcome).backward()  # type: ignore[no-untyped-call]
            outcome = self._check_and_clip(optimizer) or outcome
        if isinstance(outcome, Exception):
            buffers.restore()
            optimizer.zero_grad()
        else:
            optimizer.step()
        return outcome

    def _check_and_clip(self, optimizer: Optimizer) -> NonFiniteError | None:
        groups = optimizer.param_groups
        gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
        with torch.no_grad():
            norm = _total_norm(gradients)
            if not math.isfinite(norm):
                return NonFiniteError(
                    f"the gradients' norm is {norm}, though the loss is finite. "
                    "torch.autograd.set_detect_anomaly(True) finds the operation."
                )
            if self._clip_grad_norm is not None and norm > self._clip_grad_norm:
                torch._foreach_mul_(gradients, self._clip_grad_norm / (norm + 1e-6))
        return None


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
