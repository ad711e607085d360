"""TorchRL, on contiguous tensors in memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict  # type: ignore[import-not-found]
from torchrl.data import LazyTensorStorage, ReplayBuffer  # type: ignore[import-not-found]

from bench.replay.rows import CHUNK_ROWS, Columns, Rows


class Uniform:
    def __init__(self, rows: Rows) -> None:
        self._buffer = ReplayBuffer(storage=LazyTensorStorage(rows.capacity))
        for chunk in rows.chunks():
            tensors = {name: torch.from_numpy(column) for name, column in chunk.items()}
            self._buffer.extend(TensorDict(tensors, batch_size=[CHUNK_ROWS]))

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        return partial(self._buffer.sample, batch_size)

    def columns(self, batch: Any) -> Columns:
        return {name: tensor.numpy() for name, tensor in batch.items()}
