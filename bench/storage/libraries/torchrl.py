"""TorchRL, on its compressed storage and on its storage in files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zstandard
from torchrl import data  # type: ignore[import-not-found]

from bench.replay.libraries.torchrl import Uniform, _tensors
from bench.replay.rows import Columns, Rows
from bench.storage.games import Game


class Frames:
    """`CompressedListStorage` as it comes, with both stacks in each item."""

    def __init__(self, game: Game) -> None:
        self._buffer = data.ReplayBuffer(storage=self._storage(game.capacity))
        for chunk in game.stacked():
            self._buffer.extend(_tensors(self._stored(chunk)))

    def _storage(self, capacity: int) -> Any:
        return data.CompressedListStorage(capacity)

    def _stored(self, columns: Columns) -> Columns:
        return columns

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        return partial(self._buffer.sample, batch_size)

    def columns(self, batch: Any) -> Columns:
        return {name: column.numpy() for name, column in batch.items()}


class _CountedStorage(data.CompressedListStorage):  # type: ignore[misc]
    def __len__(self) -> int:
        return len(self._storage)  # Its own walks through every item, in each `sample`.


class TunedFrames(Frames):
    """With zstd for the frames alone, and the five frames of a transition stored once."""

    def _storage(self, capacity: int) -> Any:
        compressor, decompressor = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()

        def compress(tensor: torch.Tensor) -> Any:
            return compressor.compress(tensor.numpy().tobytes()) if tensor.ndim else tensor.clone()

        def decompress(stored: Any, metadata: dict[str, Any]) -> Any:
            if not metadata["shape"]:
                return stored
            film = np.empty(metadata["shape"], np.uint8)
            decompressor.stream_reader(stored).readinto(film.data.cast("B"))
            return torch.from_numpy(film)

        return _CountedStorage(capacity, compression_fn=compress, decompression_fn=decompress)

    def _stored(self, columns: Columns) -> Columns:
        rest = dict(columns)
        film = np.concatenate([rest.pop("obs"), rest.pop("next_obs")[:, -1:]], axis=1)
        return {**rest, "film": film}

    def columns(self, batch: Any) -> Columns:
        rest = dict(super().columns(batch))
        film = rest.pop("film")
        return {**rest, "obs": film[:, :-1], "next_obs": film[:, 1:]}


class RowsInFiles(Uniform):
    def __init__(self, rows: Rows, folder: Path) -> None:
        storage = data.LazyMemmapStorage(rows.capacity, scratch_dir=folder)
        self._buffer, self._names = data.ReplayBuffer(storage=storage), list(rows.example)
        for chunk in rows.chunks():
            self._buffer.extend(_tensors(chunk))
