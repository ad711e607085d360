"""rbcore, with its default settings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import rbcore
from bench.replay.rows import Columns, Rows


class Uniform:
    def __init__(self, rows: Rows) -> None:
        self._buffer = rbcore.ReplayBuffer(rows.capacity, seed=0)
        for chunk in rows.chunks():
            self._buffer.extend(chunk)

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        return partial(self._buffer.sample, batch_size)

    def columns(self, batch: Any) -> Columns:
        return dict(batch)
