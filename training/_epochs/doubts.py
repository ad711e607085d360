"""Warnings about set-ups that work, but are seldom what the user meant."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DistributedSampler

from training._state.generators import samplers_of
from training._trainer.stepper import Stepper

_HELD_OUT = re.compile(r"(test|val|valid|validation|eval|evaluation)([-_ ]?(set|data|loader))?")


def warn_of_untrained_loader(names: list[str]) -> None:
    likely = [name for name in names if name.lower().startswith("train")]
    if likely and "train" not in names[0].lower():
        _warn(
            f"the run trains on its first loader, {names[0]!r}, and only evaluates {likely[0]!r}. "
            "Name the one to train on with train_loader=."
        )


def warn_of_training_on_test(names: list[str]) -> None:
    if len(names) == 1 and _HELD_OUT.fullmatch(names[0].lower()):
        _warn(
            f"run() trains on {names[0]!r}, the only loader. To measure without training, call "
            f"evaluate(). If you do mean to train on it, pass train_loader={names[0]!r}."
        )


def warn_of_slow_cycle(stepper: Stepper, epochs: int) -> None:
    cycle, by_epoch = stepper.trainer.scheduler, stepper.schedules_by_epoch
    if isinstance(cycle, OneCycleLR) and by_epoch and cycle.total_steps >= 2 * epochs:
        _warn(
            f"OneCycleLR plans {cycle.total_steps} steps, but takes one an epoch, and the run ends "
            f'at epoch {epochs}. Give the Trainer scheduler_every="step".'
        )


def warn_of_padded_shards(loaders: Mapping[str, object]) -> None:
    for name, loader in loaders.items():
        for sampler in samplers_of(loader):
            if repeats := _repeats(sampler):
                _warn(
                    f"the DistributedSampler of {name!r} repeats {repeats} row(s) to even out the "
                    "shards, and the figures count them twice. The runner takes uneven shards, "
                    "such as Subset(data, range(rank, len(data), size))."
                )


def _repeats(sampler: Any) -> int:
    # A subclass need not call its parent's `__init__`.
    is_known = isinstance(sampler, DistributedSampler) and hasattr(sampler, "total_size")
    return max(0, int(sampler.total_size) - len(sampler.dataset)) if is_known else 0


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=4)
