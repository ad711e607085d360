"""Training steps: a group of batches makes one update, or leaves the model as it was."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from training._errors import NonFiniteError, SetupError
from training._metrics.base import Outputs, output
from training._metrics.rows import count_rows
from training._ranks import Ranks, StepVote
from training._trainer import devices
from training._trainer.steps import Attempt, Steps
from training._trainer.trainer import Trainer


@dataclass(slots=True)
class Update:
    """What became of a group whose gradients have been looked at."""

    lr: float | None
    grad_norm: float | None
    is_applied: bool = True
    error: Exception | None = None
    """If it was not applied: what this rank's own batches are to blame for."""


def learning_rate(trainer: Trainer) -> float | None:
    optimizer = trainer.optimizer or getattr(trainer.scheduler, "optimizer", None)
    rate = None if optimizer is None else optimizer.param_groups[0].get("lr")
    return None if rate is None else float(rate)


class TrainingSteps(Steps):
    """The gradients are a sum over batches, each times its weight and divided by `_unit`.

    That is the largest weight so far, or a batch of many tokens would overflow float16.
    """

    _has_gradients: bool
    _source: int | None  # The rank whose buffers all will have.
    _unchecked: Attempt | None  # Its loss is still on the way from the GPU.

    def __init__(
        self,
        trainer: Trainer,
        device: torch.device,
        ranks: Ranks,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        super().__init__(trainer, device)
        self.group_size = trainer._accumulate
        self._ranks = ranks
        self._optimizer = trainer.optimizer
        self._scaler = scaler
        if scaler is not None:  # It sets itself up here, which a rank without a batch needs too.
            scaler.scale(torch.zeros((), device=device))
        self._before_group = _BufferBackup(trainer.model)
        self._before_batch = _BufferBackup(trainer.model)
        self._reset()

    @property
    def has_batches(self) -> bool:
        """Whether any batch of the group, on any rank, is to reach the model."""
        return self._source is not None

    def attempt(self, batch: Any) -> Attempt:
        if self._optimizer is None:
            return super().attempt(batch)
        backup = self._before_batch if self._has_begun else self._before_group
        self._begin(self._optimizer)
        if backup is self._before_batch:
            backup.save()
        attempt = self._forward(batch)
        loss: Any = attempt.outputs.get("loss")
        is_alone = self.group_size == 1 and not self.is_joint
        if is_alone and devices.is_remote(loss) and loss.requires_grad:
            self._unchecked = attempt  # The host then waits only once, for the gradients' norm.
        else:
            self._check_loss(attempt)
        if attempt.error is not None:
            if not self.is_joint:  # There a backward pass still follows.
                backup.restore()
            return attempt
        if self.group_size > 1:
            attempt.weight = count_rows(batch, attempt.readable)
            if not 0 <= attempt.weight < math.inf:
                raise SetupError(f'"rows" is {attempt.weight}. Return a count of 0 or more.')
        if not self.is_joint:
            self._backward(attempt, attempt.weight, attempt.weight)
        return attempt

    def count(self, attempt: Attempt | None, vote: StepVote) -> None:
        if self.is_joint and attempt is not None and self._optimizer is not None:
            own = vote.weights.get(self._ranks.rank, 0.0)
            self._backward(attempt, own, max(vote.weights.values(), default=0.0))
            if attempt.error is not None:
                self._before_group.restore()
        if vote.weights and not (vote.failures and self.group_size == 1):
            self._total += sum(vote.weights.values())
            self._source = next(iter(vote.weights))

    def update(self) -> Update:
        """Straight after a roll call: apply the group. If that fails, `keep` or `drop` follows."""
        trainer, optimizer = self._trainer, self._optimizer
        update = Update(learning_rate(trainer), None)
        assert self._source is not None
        self._ranks.copy_buffers(self._before_group.buffers(), self._source)
        if optimizer is not None:
            self._begin(optimizer)
            self._optimize(optimizer, update)
        if update.is_applied:
            self._reset()
            if trainer.scheduler is not None and trainer._scheduler_every == "step":
                trainer.scheduler.step()
        return update

    def forgive_overflow(self) -> bool:
        """After an update that no batch has spoilt: go on with a smaller scale, if there is one."""
        if self._scaler is None or self._optimizer is None:
            return False
        self._scaler.update()
        if self._scaler.get_scale() < 1:
            return False
        self._optimizer.zero_grad()
        self._reset()
        return True

    def drop(self) -> None:
        if self._has_begun and self._optimizer is not None:
            self._before_group.restore()
            self._optimizer.zero_grad()
        if self._scaler is not None:  # It forgets that it has unscaled, and keeps its scale.
            self._scaler.update(self._scaler.get_scale())
        self._reset()

    def _reset(self) -> None:
        self._has_begun = self._has_gradients = False
        self._unit = self._total = 0.0
        self._source = self._unchecked = None

    def _begin(self, optimizer: Optimizer) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._before_group.save()
            optimizer.zero_grad()

    def _backward(self, attempt: Attempt, weight: float, largest: float) -> None:
        assert self._optimizer is not None
        loss = _loss_to_minimise(attempt.outputs)
        if self._has_gradients and all(p.grad is None for p in _parameters(self._optimizer)):
            raise SetupError("the step clears the gradients that accumulate. Remove its zero_grad.")
        if largest > self._unit:
            if self._unit:
                _scale(_gradients(self._optimizer), self._unit / largest)
            self._unit = largest
        if weight != self._unit or not weight:
            loss = loss * (weight and weight / self._unit)
        if attempt is self._unchecked:  # A loss that is not finite has to show in the norm.
            loss = loss * (1 + 0 * loss.detach())
        if self._scaler is not None:
            loss = self._scaler.scale(loss)
        loss.backward()  # type: ignore[no-untyped-call]
        if self.group_size > 1 and not self._has_gradients:
            self._has_gradients = any(p.grad is not None for p in _parameters(self._optimizer))
        if self._ranks.size > 1 and any(g.is_sparse for g in _gradients(self._optimizer)):
            raise SetupError("ranks cannot average sparse gradients. Use sparse=False.")

    def _optimize(self, optimizer: Optimizer, update: Update) -> None:
        ranks, scaler, limit = self._ranks, self._scaler, self._trainer._clip_grad_norm
        share = self._total and self._unit / self._total
        gradients = own = _gradients(optimizer)
        if ranks.size > 1 and not self.is_joint:
            ranks.sum_gradients(_parameters(optimizer), share)
            gradients = _gradients(optimizer)
        else:  # fully_shard has already divided by the number of ranks.
            _scale(gradients, share * ranks.size)
        if scaler is not None and gradients:
            scaler.unscale_(optimizer)
            gradients = _gradients(optimizer)
        norm = update.grad_norm = _total_norm(gradients, sharded=self.is_joint)
        if not gradients and self._unchecked is not None:  # The host has not waited yet.
            devices.finish_reading(self._unchecked.outputs)
        if not math.isfinite(norm):
            update.is_applied, update.error = False, self._blame(own)
            return
        if limit is not None and norm > limit:
            _scale(gradients, limit / (norm + 1e-6))
        optimizer.step()  # The scaler's own `step` would only look for an overflow again.
        if scaler is not None and gradients:
            scaler.update()

    def _blame(self, own: list[Tensor]) -> Exception | None:
        if (attempt := self._unchecked) is not None:
            self._check_loss(attempt)
            if attempt.error is not None:
                return attempt.error
        if self._scaler is not None or self.is_joint:
            return None
        norm = _total_norm(own, sharded=False)
        return None if math.isfinite(norm) else bad_gradients(norm)


def bad_gradients(norm: float | None) -> NonFiniteError:
    return NonFiniteError(
        f"the gradients' norm is {norm}, though the loss is finite. "
        "torch.autograd.set_detect_anomaly(True) finds the operation."
    )


class _BufferBackup:
    """A model's buffers before a step: one NaN batch would poison its running statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [module._buffers for module in model.modules() if module._buffers]
        self._saved: list[tuple[dict[str, Tensor | None], str, Tensor, Tensor]] = []

    def buffers(self) -> Iterator[Tensor]:
        """Give those of now, without a walk through all modules."""
        return (b for table in self._tables for b in table.values() if b is not None)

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
    return [grad for p in _parameters(optimizer) if (grad := p.grad) is not None]


def _scale(gradients: list[Tensor], factor: float) -> None:
    if gradients and factor != 1:
        with torch.no_grad():
            torch._foreach_mul_(gradients, factor)


def _total_norm(gradients: list[Tensor], *, sharded: bool) -> float:
    if not gradients:
        return 0.0
    if sharded:
        partial: Any = nn.utils.get_total_norm(gradients)
        return float(partial.full_tensor())
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    # nn.utils.get_total_norm gives the same, but spends longer in Python than a small step's sums.
    norms: Any = torch._foreach_norm(dense)
    if not all(n.is_cpu for n in norms):  # The host then waits only once.
        norms = torch.stack([n.to(norms[0].device) for n in norms]).tolist()
    norm = math.hypot(*map(float, norms))
    if math.isinf(norm):  # The squares of finite gradients may overflow their own dtype.
        norm = math.hypot(*(g.abs().cpu().double().norm().item() for g in dense))
    return norm
