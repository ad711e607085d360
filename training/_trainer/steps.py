"""Calling the user's step on one batch. These are the steps of a pass that only evaluates."""

import contextlib
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from training._errors import NonFiniteError, SetupError
from training._metrics.base import Outputs, as_floats
from training._ranks import StepVote
from training._trainer import devices
from training._trainer.sharding import is_sharded
from training._trainer.trainer import Trainer


@dataclass(slots=True)
class Attempt:
    """The step's work on one batch."""

    batch: Any
    outputs: Outputs = field(default_factory=dict)
    readable: Outputs = field(default_factory=dict)
    """The outputs, with their single numbers on the host."""
    weight: float = 1.0
    """Its share in the update, beside those of the other batches."""
    error: Exception | None = None
    """A failure that may be skipped. One that may not is raised."""


class Steps:
    """Batches come in groups. Each is attempted and counted, and the group finished or dropped."""

    group_size = 1

    def __init__(self, trainer: Trainer, device: torch.device) -> None:
        self._trainer = trainer
        self._device = device
        self.is_joint = is_sharded(trainer.model)
        """Whether no rank can take a step unless all do."""

    def attempt(self, batch: Any) -> Attempt:
        attempt = self._forward(batch)
        self._check_loss(attempt)
        return attempt

    def stand_in(self, batch: Any) -> Attempt:
        """Take a joint step for the other ranks' sake, which counts for nothing."""
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(gpus):  # so that a resume may stand in with any batch
            return self.attempt(batch)

    def count(self, attempt: Attempt | None, vote: StepVote) -> None:
        """Straight after a vote in which some rank had a batch: add this round to the group."""

    def drop(self) -> None:
        """Leave the model as it was before the group."""

    def _forward(self, batch: Any) -> Attempt:
        trainer = self._trainer
        if trainer._device is not None:
            batch = devices.to_device(batch, trainer._device)
        try:
            with self._autocast():
                outputs = trainer._step(trainer.model, batch)
        except Exception as error:
            if self.is_joint:  # The other ranks may be waiting inside the model.
                raise
            return Attempt(batch, error=error)
        if not isinstance(outputs, Mapping):
            raise SetupError(
                f'the step returned {type(outputs).__name__}. Return a dict: {{"loss": loss}}.'
            )
        return Attempt(batch, outputs, devices.start_reading(outputs))

    def _autocast(self) -> AbstractContextManager[object]:
        if (dtype := self._trainer._autocast_dtype) is None:
            return contextlib.nullcontext()
        # A step that does its own optimising would go on with casts of the old weights.
        caches = self._trainer.optimizer is not None
        return torch.autocast(self._device.type, dtype, cache_enabled=caches)

    def _check_loss(self, attempt: Attempt) -> None:
        if attempt.readable is not attempt.outputs:
            devices.finish_reading(attempt.outputs)
        if "loss" in attempt.readable:
            loss = attempt.readable["loss"]
            is_one = isinstance(loss, Tensor) and loss.numel() == 1
            value = loss.item() if is_one else float(as_floats(loss).sum())
            if not math.isfinite(value):
                attempt.error = NonFiniteError(
                    f"the loss is {value}. Check the batch and the learning rate."
                )
