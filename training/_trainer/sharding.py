"""Models whose ranks each hold a part of the weights: under `fully_shard`, and in no other way.

torch's modules for that take a second to import, so only a sharded model loads them.
"""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from training._errors import SetupError
from training._trainer.wrappers import as_saved, ddp_around, innermost, plain_name, respelt

_WRAPPERS = ("FullyShardedDataParallel", "ShardedDataParallel", "DeepSpeedEngine")
_MARKS = {"ds_id": "DeepSpeed's ZeRO", "tensor_model_parallel": "tensor parallelism"}


def is_sharded(model: nn.Module) -> bool:
    return _class_among(innermost(model), "FSDPModule") is not None


def reshard(model: nn.Module) -> None:
    """Drop the whole weights that a forward pass without a backward one has left in place."""
    module: Any
    for module in model.modules():
        if _class_among(module, "FSDPModule"):
            module.reshard()


def check_sharding(model: nn.Module, optimizer: Optimizer | None) -> None:
    """Refuse sharding under which the runner would copy one rank's part over another's."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    reshard(model)
    many, sharded = dist.get_world_size() > 1, is_sharded(model)
    kinds = [_class_among(module, *_WRAPPERS) for module in model.modules() if many]
    kinds.append(_class_among(optimizer, "ZeroRedundancyOptimizer", "OSS"))
    if sharded and ddp_around(model):
        kinds.append("fully_shard inside DistributedDataParallel")
    if not sharded and any(_class_among(module, "FSDPModule") for module in model.modules()):
        kinds.append("fully_shard on parts of a model, but not on the whole")
    for name, parameter in model.named_parameters():
        kinds += [kind for mark, kind in _MARKS.items() if many and getattr(parameter, mark, False)]
        if not sharded:
            kinds.append(_class_among(parameter, "DTensor", "ShardedTensor"))
        elif not _is_spread_evenly(parameter):
            kinds.append(f"{name!r}, which fully_shard alone has not spread over all the ranks")
    if kind := next(filter(None, kinds), None):
        raise SetupError(
            f"the runner cannot drive {kind}: it would mix up the ranks' shards. Pass the model "
            "plain, in DistributedDataParallel or under fully_shard, with a plain optimizer."
        )
    groups = optimizer.param_groups if sharded and optimizer is not None else []
    if not all(_is_spread_evenly(p) for group in groups for p in group["params"]):
        raise SetupError(
            "the optimizer holds weights that are not sharded. Make it after fully_shard, "
            "and before the model is first called."
        )


def whole_model_state(model: nn.Module) -> dict[str, Any]:
    """On every rank at once: gather the model's state on rank 0. The others get none."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    whole = get_model_state_dict(innermost(model), options=options)
    if dist.get_rank():
        return {}
    state = as_saved(model).state_dict()  # For its keys, and its layers' versions.
    state.update({key: whole[plain_name(key)] for key in state})
    return state


def load_whole_model_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """On every rank at once: take this rank's part of a whole state."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    inner = innermost(model)
    plain = {plain_name(key): value for key, value in respelt(state, inner).items()}
    set_model_state_dict(inner, plain, options=StateDictOptions(full_state_dict=True))


# torch's own calls for optimizers would key the state by name, and take a step if there is none.


def whole_optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    """On every rank at once: gather the optimizer's state on rank 0. The others keep their own."""

    def whole(value: Any) -> Any:
        if not _class_among(value, "DTensor"):
            return value
        gathered = value.full_tensor()
        return value if dist.get_rank() else gathered.cpu()

    saved = optimizer.state_dict()
    state = {n: {k: whole(v) for k, v in own.items()} for n, own in sorted(saved["state"].items())}
    return {**saved, "state": state}


def load_whole_optimizer_state(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    from torch.distributed.tensor import Replicate, distribute_tensor

    def part(value: Any, weight: Any, key: str) -> Any:
        if not isinstance(value, Tensor) or key == "step" or not value.ndim:
            return value
        mesh = weight.device_mesh
        places = weight.placements if value.shape == weight.shape else [Replicate()] * mesh.ndim
        return distribute_tensor(value, mesh, places, src_data_rank=None)

    weights = [p for group in optimizer.param_groups for p in group["params"]]
    state = {
        number: {key: part(value, weights[number], key) for key, value in own.items()}
        for number, own in saved["state"].items()
    }
    optimizer.load_state_dict({**saved, "state": state})


def _is_spread_evenly(parameter: Any) -> bool:
    if not _class_among(parameter, "DTensor"):
        return False
    *copies, cut = parameter.placements
    is_plain = type(cut).__name__ == "Shard" and all(each.is_replicate() for each in copies)
    return is_plain and parameter.device_mesh.size() == dist.get_world_size()


def _class_among(value: object, *names: str) -> str | None:
    return next((kind.__name__ for kind in type(value).__mro__ if kind.__name__ in names), None)
