"""The settings of optimizers and schedulers, so that a resume can name those that it overrides.

A checkpoint keeps them twice: as the run was "given" them, which an unchanged script gives again,
and as it has "reached" them under a schedule, which objects that have trained already hold.
"""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Hyperparameters = dict[str, Any]
"""Numbers, strings and lists of those, under names such as `scheduler.T_max`."""

# Counters, and what repeats another setting.
_LEFT_OUT = frozenset(
    {"params", "param_names", "base_lrs", "last_epoch", "T_cur", "T_i", "best"}
    | {"num_bad_epochs", "cooldown_counter"}
)
_PRIVATE_SETTINGS = frozenset({"_schedulers", "_milestones", "_schedule_phases"})


def settings_of(parts: Mapping[str, object]) -> Hyperparameters:
    """Return the settings of the optimizers and schedulers among `parts`."""
    settings: Hyperparameters = {}
    for name, part in parts.items():
        if isinstance(part, Optimizer):
            groups = list(map(_unscheduled, part.param_groups))
            settings.update(_flatten(groups[0] if len(groups) == 1 else groups, name))
        elif isinstance(part, LRScheduler):
            settings.update(_flatten(part.state_dict(), name))
    return settings


def reconcile(
    given: Hyperparameters, loaded: Hyperparameters, saved: Mapping[str, Hyperparameters]
) -> tuple[Hyperparameters, list[str]]:
    """Return the settings that a resumed run goes on with, and the given ones that it ignores."""
    settings, ignored = {}, []
    for name, value in given.items():
        now = loaded.get(name, value)
        # A hook on `load_state_dict` may have changed what was loaded.
        is_as_saved = now == saved.get("reached", {}).get(name)
        settings[name] = saved.get("given", {}).get(name, now) if is_as_saved else now
        if value not in (now, settings[name]):
            ignored.append(name)
    return settings, ignored


def _unscheduled(group: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what a scheduler works out from the group's other entries."""
    scheduled = {"lr"} if "initial_lr" in group else set()
    if "max_momentum" in group:
        scheduled |= {"momentum", "betas"}
    return {key: value for key, value in group.items() if key not in scheduled}


def _flatten(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, collections.Counter):  # MultiStepLR's milestones
        value = sorted(value.elements())
    if isinstance(value, Mapping):
        for key, part in value.items():
            if key in _PRIVATE_SETTINGS or not (key in _LEFT_OUT or str(key).startswith("_")):
                yield from _flatten(part, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        if all(map(_is_plain, parts := list(map(_number, value)))):
            yield name, parts
        else:
            for index, part in enumerate(value):
                yield from _flatten(part, f"{name}[{index}]")
    elif _is_plain(value := _number(value)):
        yield name, value


def _number(value: Any) -> Any:
    is_scalar = isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim == 0
    return value.item() if is_scalar else value


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)
