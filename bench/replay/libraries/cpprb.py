"""cpprb, told each field's shape and type."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cpprb  # type: ignore[import-not-found]

from bench.replay.rows import Columns, Rows


class Uniform:
    def __init__(self, rows: Rows) -> None:
        fields = {k: {"shape": v.shape or 1, "dtype": v.dtype} for k, v in rows.example.items()}
        self._buffer = cpprb.ReplayBuffer(rows.capacity, fields)
        for chunk in rows.chunks():
            self._buffer.add(**chunk)

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        return partial(self._buffer.sample, batch_size)

    def columns(self, batch: Any) -> Columns:
        return dict(batch)
