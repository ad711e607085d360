"""From records to blocks of the window, and from the window to the batches of one pass."""

import asyncio
import collections
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aionet._internal import get_logger
from training._errors import DataError, SetupError
from training.sources._threads import Stop, Threads, outcome
from training.sources.selfplay._folder import record_files
from training.sources.selfplay._sgf import Game
from training.sources.selfplay._window import Block, PositionWindow

_log = get_logger(__name__)

_CAUSES_SHOWN = 3

BatchArrays = dict[str, NDArray[Any]]
Scan = Callable[..., Iterator[Game | DataError]]


class Packer:
    """Makes one block, without the games that cannot be used. It belongs on a thread."""

    def __init__(self, board_size: int, scan_file: Scan) -> None:
        self.skipped = 0
        self._causes: list[ValueError] = []
        self._board_size, self._scan_file = board_size, scan_file

    def pack(self, what: str, records: Sequence[Path | Game], stop: Stop) -> Block:
        """Refuse `records`, which messages call `what`, if they have no usable move."""
        block = Block(self._board_size, self._good(self._scan(records), stop))
        causes = " | ".join(map(str, self._causes))
        if self.skipped:
            _log.warning("games skipped", source=what, count=self.skipped, causes=causes)
        if not len(block):
            size = self._board_size
            files = [str(record) for record in records if isinstance(record, Path)]
            detail = causes or ", ".join(files[:_CAUSES_SHOWN]) or "nothing to read"
            message = (
                f"no {size}x{size} game with a move is left in {what}, "
                f"after skipping {self.skipped}: {detail}"
            )
            blamed = [cause.path for cause in self._causes if isinstance(cause, DataError)] or files
            raise DataError(message, blamed[0]) if blamed else SetupError(message)
        return block

    def _scan(self, records: Sequence[Path | Game]) -> Iterator[Game | ValueError]:
        size = self._board_size
        for number, record in enumerate(records, 1):
            if isinstance(record, Path):
                for path in record_files(record):
                    yield from self._scan_file(path, size=size)
            elif record.size == size:
                yield record
            else:
                yield ValueError(f"record {number} has size {record.size}, not {size}")

    def _good(self, games: Iterable[Game | ValueError], stop: Stop) -> Iterator[Game]:
        for game in games:
            stop.check()
            if isinstance(game, Game):
                yield game
                continue
            self.skipped += 1
            if len(self._causes) < _CAUSES_SHOWN:
                self._causes.append(game)


@dataclass(frozen=True)
class Draws:
    """Each batch has a seed of its own, so neither threads nor earlier batches affect it."""

    window: PositionWindow
    iteration: int
    seed: int
    batch_size: int
    batches: int

    def batch(self, index: int) -> BatchArrays:
        sequence = np.random.SeedSequence(self.seed, spawn_key=(self.iteration, index))
        return self.window.sample(self.batch_size, int(sequence.generate_state(1, np.uint64)[0]))


class IterationPass:
    """The batches of one iteration, prepared ahead on threads.

    Not a generator: one that is left early would wait for the garbage collector to end it.
    """

    def __init__(
        self, begin: Callable[["IterationPass"], Awaitable[Draws]], pool: Threads, ahead: int
    ) -> None:
        self._begin, self._pool, self._ahead = begin, pool, ahead
        self._draws: Draws | None = None
        self._pending: collections.deque[asyncio.Future[BatchArrays]] = collections.deque()
        self._given = 0
        self._began = 0.0
        self._has_ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> BatchArrays:
        """Return the next batch. Cancelling it loses none."""
        if self._has_ended:
            raise StopAsyncIteration
        if self._draws is None:
            self._draws = await self._begin(self)
            self._began = time.monotonic()
        draws, pending = self._draws, self._pending
        if self._given == draws.batches:
            self.end()
            raise StopAsyncIteration
        while len(pending) < min(self._ahead, draws.batches - self._given):
            pending.append(self._pool.start(draws.batch, self._given + len(pending)))
        batch = await outcome(pending[0])
        if self._has_ended:
            raise StopAsyncIteration
        pending.popleft()
        self._given += 1
        return batch

    async def aclose(self) -> None:
        self.end()

    def end(self) -> None:
        """Let go of the window and of the batches that were made ahead."""
        if self._draws is not None:
            _log.info(
                "iteration trained",
                iteration=self._draws.iteration,
                batches=self._given,
                training_seconds=round(time.monotonic() - self._began, 3),
            )
        self._has_ended, self._draws = True, None
        self._pending.clear()
