"""rbcore, with `compress` or `storage_dir`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import rbcore
from bench.replay.libraries.ours import Stacked, Uniform
from bench.replay.rows import Columns, Rows
from bench.replay.steps import GAMMA, STACK
from bench.storage.games import Game


class Frames:
    def __init__(self, game: Game, **options: Any) -> None:
        self._buffer = rbcore.TransitionBuffer(
            game.capacity, frame_stack=STACK, gamma=GAMMA, seed=0, **options
        )
        for chunk in game.chunks():
            self._buffer.extend(chunk)

    def sampler(self, batch_size: int) -> Callable[[], Any]:
        return partial(self._buffer.sample, batch_size)

    def columns(self, batch: Any) -> Columns:
        return dict(batch)


class RowsInFiles(Uniform):
    def __init__(self, rows: Rows, folder: Path) -> None:
        self._folder = folder
        super().__init__(rows)

    def _create(self, capacity: int) -> Any:
        return rbcore.ReplayBuffer(capacity, seed=0, storage_dir=self._folder)


class StacksInFiles(Stacked):
    def __init__(self, rows: Rows, folder: Path) -> None:
        self._folder = folder
        super().__init__(rows)

    def _create(self, capacity: int) -> Any:
        return rbcore.TransitionBuffer(
            capacity, frame_stack=STACK, gamma=GAMMA, seed=0, storage_dir=self._folder
        )
