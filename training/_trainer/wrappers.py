"""Seeing through `torch.compile` and `DistributedDataParallel`, and the names that they change."""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

_WRAPPED = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)(\.|$)")
_COMPILED_DDP = "_orig_mod.module."


def innermost(model: nn.Module) -> nn.Module:
    """Return the model that the user has wrapped."""
    *_, last = _layers(model)
    return last


def ddp_around(model: nn.Module) -> DistributedDataParallel | None:
    return next((m for m in _layers(model) if isinstance(m, DistributedDataParallel)), None)


def as_saved(model: nn.Module) -> nn.Module:
    """Return the module whose keys a checkpoint has: all but an outermost DDP."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def plain_name(name: str) -> str:
    """Return the name of a module or tensor as it would be with no part of the model wrapped."""
    return _WRAPPED.sub("", name).rstrip(".")


def respelt(state: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Return a state that was saved under any wrappers, with the keys of the unwrapped `model`."""
    keys = {plain_name(key): key for key in model.state_dict()}
    hides_ddp = keys.keys() != set(map(plain_name, state))
    prefix = _COMPILED_DDP if hides_ddp else ""

    def rename(items: Mapping[str, Any], names: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
        for key, value in items.items():
            plain = plain_name(f"{key}.".removeprefix(prefix))
            yield names.get(plain, plain), value

    result = collections.OrderedDict(rename(state, keys))
    if (versions := getattr(state, "_metadata", None)) is not None:
        modules = {plain_name(name): name for name, _ in model.named_modules()}
        vars(result)["_metadata"] = collections.OrderedDict(rename(versions, modules))
    return result


def _layers(model: nn.Module) -> Iterator[nn.Module]:
    inner: nn.Module | None = model
    while inner is not None:
        yield inner
        name = "module" if isinstance(inner, DistributedDataParallel) else "_orig_mod"
        inner = inner._modules.get(name)
