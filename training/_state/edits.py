"""What a run has changed in its model and optimizers that their `state_dict` leaves out.

Only changes are kept, so what the script itself sets up differently on a resume still counts.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from training._trainer.wrappers import plain_name

_EVERY_MODULES = frozenset(vars(nn.Module()))
_PLAIN = (type(None), bool, int, float, str)
_ABSENT = object()


class Edits:
    """Frozen or thawed parameters, the layers' own attributes, and groups of parameters."""

    def __init__(
        self, model: nn.Module, optimizers: Mapping[str, Optimizer], device: torch.device
    ) -> None:
        self._model, self._optimizers, self._device = model, optimizers, device
        self._learning = {name: p.requires_grad for name, p in self._parameters().items()}
        self._attributes = {
            path: {key: (value, _version(value)) for key, value in _attributes(module).items()}
            for path, module in self._modules().items()
        }
        self._weights = {name: _weights(optimizer) for name, optimizer in optimizers.items()}
        self._groups = {name: self._members(name) for name in optimizers}

    def capture(self) -> dict[str, Any]:
        learning = {name: p.requires_grad for name, p in self._parameters().items()}
        groups = {name: self._members(name) for name in self._optimizers}
        attributes = {path: self._changed(path, m) for path, m in self._modules().items()}
        edits = {
            "requires_grad": {k: v for k, v in learning.items() if self._learning.get(k) != v},
            "param_groups": {k: v for k, v in groups.items() if self._groups.get(k) != v},
            "attributes": {path: changed for path, changed in attributes.items() if changed},
        }
        return {kind: changes for kind, changes in edits.items() if changes}

    def restore(self, edits: Mapping[str, Any]) -> None:
        """Make the changes again, and go on counting them as changes."""
        parameters, modules = self._parameters(), self._modules()
        for name, learns in edits.get("requires_grad", {}).items():
            parameters[name].requires_grad_(learns)
            self._learning.pop(name, None)
        for name, groups in edits.get("param_groups", {}).items():
            known: dict[object, Tensor] = dict(enumerate(self._weights[name]))
            known |= parameters.items()
            members = [[known[member] for member in group] for group in groups]
            own = self._optimizers[name].param_groups
            own[len(groups) :] = []
            own += [dict(self._optimizers[name].defaults) for _ in groups[len(own) :]]
            for group, weights in zip(own, members, strict=True):
                group["params"] = weights
            self._groups.pop(name, None)
        for path, changed in edits.get("attributes", {}).items():
            for key, (value, is_on_device) in changed.items() if path in modules else ():
                setattr(modules[path], key, value.to(self._device) if is_on_device else value)
                self._attributes[path].pop(key, None)

    def _parameters(self) -> dict[str, nn.Parameter]:
        return {plain_name(name): p for name, p in self._model.named_parameters()}

    def _modules(self) -> dict[str, nn.Module]:
        return {plain_name(name): module for name, module in self._model.named_modules()}

    def _members(self, optimizer: str) -> list[list[object]]:
        """Name each group's weights as the model does, or else by their place at the start."""
        names: dict[int, object] = {id(p): n for n, p in enumerate(self._weights[optimizer])}
        names |= {id(p): name for name, p in self._parameters().items()}
        groups = self._optimizers[optimizer].param_groups
        return [[names.get(id(p)) for p in group["params"]] for group in groups]

    def _changed(self, path: str, module: nn.Module) -> dict[str, tuple[Any, bool]]:
        before, changed = self._attributes.get(path, {}), {}
        for key, value in _attributes(module).items():
            was, version = before.get(key, (_ABSENT, 0))
            is_same = _is_plain(value) and type(was) is type(value) and was == value
            if is_same or (was is value and version == _version(value)):
                continue
            if _is_plain(value):
                changed[key] = (value, False)
            elif type(value) is not Tensor or value.layout is not torch.strided:
                return {}  # A flag that says a cache is filled must not come back without it.
            elif not value.requires_grad:  # Otherwise it is left over from a forward pass.
                changed[key] = (value, not value.is_cpu)
        return changed


def _attributes(module: nn.Module) -> dict[str, Any]:
    unsaved = module._non_persistent_buffers_set & module._buffers.keys()
    own = {key: value for key, value in vars(module).items() if key not in _EVERY_MODULES}
    return own | {key: module._buffers[key] for key in sorted(unsaved)}


def _version(value: object) -> int:
    return value._version if type(value) is Tensor and not value.is_inference() else 0


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in _PLAIN or isinstance(value, np.number | np.bool_)


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]
