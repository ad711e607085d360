"""Models whose ranks each hold a part of the weights."""

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from training._errors import SetupError

_WRAPPERS = ("FullyShardedDataParallel", "ShardedDataParallel", "DeepSpeedEngine")
_TENSORS = ("DTensor", "ShardedTensor")
_MARKS = {"ds_id": "DeepSpeed's ZeRO", "tensor_model_parallel": "tensor parallelism"}


def check_sharding(model: nn.Module, optimizer: Optimizer | None) -> None:
    """Refuse sharding under which the runner would copy one rank's part over another's."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    many = dist.get_world_size() > 1
    kinds = [_class_among(module, *_WRAPPERS) for module in model.modules() if many]
    kinds.append(_class_among(optimizer, "ZeroRedundancyOptimizer", "OSS"))
    for parameter in model.parameters():
        kinds.append(_class_among(parameter, *_TENSORS))
        kinds += [kind for mark, kind in _MARKS.items() if many and getattr(parameter, mark, False)]
    if kind := next(filter(None, kinds), None):
        raise SetupError(
            f"the runner cannot drive {kind}: it would mix up the ranks' shards. "
            "Pass the model plain or in DistributedDataParallel, with a plain optimizer."
        )


def _class_among(value: object, *names: str) -> str | None:
    # By name, since most of these take long to import, or belong to other libraries.
    return next((kind.__name__ for kind in type(value).__mro__ if kind.__name__ in names), None)
