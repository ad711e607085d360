"""TorchRL, on contiguous tensors in memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict  # type: ignore[import-not-found, unused-ignore]
from torchrl import data  # type: ignore[import-not-found]

from bench.replay.libraries import call_with_each
from bench.replay.rows import Columns, Rows, pieces


class Uniform:
    def __init__(self, rows: Rows, width: int = 1, **options: Any) -> None:
        self._buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(rows.capacity), **options)
        self._width, self._names = width, list(rows.example)
        for chunk in rows.chunks():
            self._buffer.extend(_tensors(chunk))

    def writer(self, columns: Columns) -> Callable[[], None]:
        if self._width == 1:
            return call_with_each(self._buffer.add, _tensors(columns).unbind(0))
        chunks = [_tensors(piece) for piece in pieces(columns, self._width)]
        return call_with_each(self._buffer.extend, chunks)

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        return partial(self._buffer.sample, batch_size)

    def columns(self, batch: Any) -> Columns:
        return {name: batch[name].numpy() for name in self._names}


class Windows(Uniform):
    """Nothing is added, so the cache of episode boundaries stays warm: its best case."""

    def __init__(self, rows: Rows, length: int) -> None:
        slices = data.SliceSampler(
            slice_len=length, traj_key="episode", truncated_key=None, cache_values=True
        )
        super().__init__(rows, sampler=slices)


def _tensors(columns: Columns) -> Any:
    tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
    return TensorDict(tensors, batch_size=[len(columns["reward"])])
