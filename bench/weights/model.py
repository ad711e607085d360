"""The model that every contender publishes and fills."""

import zlib

import torch

from bench.harness import Corrupt

State = dict[str, torch.Tensor]

LAYERS = 64
WARM_UPS = 4  # versions, until each contender reuses its memory


def state_of(size: int, *, is_random: bool, dtype: torch.dtype = torch.float32) -> State:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    count = size // LAYERS // dtype.itemsize
    make = torch.randn if is_random else torch.ones
    return {f"layer.{n}": (make(count) * 0.02).to(dtype) for n in range(LAYERS)}


def train(state: State) -> None:
    """Change every value."""
    for tensor in state.values():
        tensor.mul_(-1.01).add_(0.001).clamp_(-0.1, 0.1)


def checksum(state: State) -> int:
    value = 0
    for tensor in state.values():
        value = zlib.crc32(tensor.view(torch.uint8).numpy().data, value)
    return value


def check(state: State, checksums: list[int]) -> None:
    if set(checksums) != {checksum(state)}:
        raise Corrupt("a model differs from the weights that were published")
