"""What `test_model_forms.py` runs under torchrun: models that are wrapped or sharded."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import training
from tests.training import line, torchrun

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


@scenario
async def other_sharding_is_refused_by_name(folder):
    def refused(name, model, optimizer=None):
        optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0)
        with pytest.raises(training.SetupError, match=name):
            training.Trainer(model, optimizer, line.step)

    flat = FullyShardedDataParallel(nn.Linear(3, 1), device_id=torch.device("cpu"))
    refused("FullyShardedDataParallel", flat)
    refused("FullyShardedDataParallel", nn.Sequential(flat))
    mesh = init_device_mesh("cpu", (2,))
    refused("DTensor", parallelize_module(nn.Linear(3, 2), mesh, ColwiseParallel()))
    plain = nn.Linear(3, 1)
    zero = ZeroRedundancyOptimizer(plain.parameters(), torch.optim.Adam)
    refused("ZeroRedundancyOptimizer", plain, zero)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torchrun.play(SCENARIOS, Path(sys.argv[1]))
    dist.destroy_process_group()
