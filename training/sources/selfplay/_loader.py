"""The loader: a window of the last iterations' games, and one iteration for each pass."""

import asyncio
import contextlib
import copy
import os
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from pathlib import Path
from ssl import SSLContext
from typing import Any, Self

from aionet._internal import PEER_TIMEOUT, ChannelSettings, check_timeout, get_logger
from training._errors import DataError, SetupError, SetupTypeError, whole_number
from training.sources._threads import Threads, run_stoppable
from training.sources.selfplay._batches import BatchArrays, Draws, IterationPass, Packer, Scan
from training.sources.selfplay._board import MAX_SIZE, MIN_SIZE
from training.sources.selfplay._coordinator import Tally, WorkerPort
from training.sources.selfplay._folder import iteration_files, scan_whole_games
from training.sources.selfplay._sgf import Game, scan_games
from training.sources.selfplay._window import Block, PositionWindow

_log = get_logger(__name__)

_PathLike = str | os.PathLike[str]


class SelfPlayLoader:
    """Batches of Go positions, drawn uniformly from the games of the last iterations.

    One pass is one iteration, counted from 0, even if it is left early. With an address, a pass
    first tells the workers and waits for their games. Then it reads `iter-<iteration>-<node>.sgf`
    of each node that has reported, and yields the batches that docs/reference/go-records.md
    describes. With no address nothing waits, and it reads every node's file.

    A pass that fails or is cancelled before its games are read leaves `iteration` as it was.
    It raises TimeoutError, FileNotFoundError for a missing iteration, or DataError if no game
    of the iteration can be used. After the last two, workers are asked for the iteration again.
    Other bad games are skipped with a warning, and counted in `skipped_games`.

    Args:
        folder: where the games are. Workers share it.
        board_size: the lines of the square board, from 2 to 25.
        batch_size: the positions in a batch.
        address: where to listen for each `SelfPlayWorker`.
        seed: the same seed and games give the same batches, with any number of threads.
        moves_per_iter: a pass waits until the workers have reported more moves than this.
        max_iters: the iterations in the window that batches are drawn from.
        batches: the batches in a pass. The default is `moves_per_iter // batch_size`.
        threads: how many build batches.
        weights: returns what the workers play with, which may be anything that a `Sender` can
            send. It is called as each iteration starts, and its result is copied.
        zmq_address: where to listen for ZeroMQ workers. It needs the `zmq` extra.
        timeout: the seconds that a pass may wait for games, or None for no limit.
        peer_timeout, token, ssl, shared_memory: as for `aionet.Receiver`, and for `address` alone.

    Raises:
        SetupError: a number is out of range, or `token` or `ssl` is given for `zmq_address` alone.
    """

    def __init__(
        self,
        folder: _PathLike,
        *,
        board_size: int,
        batch_size: int,
        address: str | None = None,
        seed: int = 0,
        moves_per_iter: int = 300_000,
        max_iters: int = 20,
        batches: int | None = None,
        threads: int = 2,
        weights: Callable[[], Any] | None = None,
        zmq_address: str | None = None,
        timeout: float | None = None,
        peer_timeout: float = PEER_TIMEOUT,
        token: str | None = None,
        ssl: SSLContext | None = None,
        shared_memory: bool = True,
    ) -> None:
        self._folder = Path(folder)
        self._board_size = whole_number("board_size", board_size, least=MIN_SIZE, most=MAX_SIZE)
        self._batch_size = whole_number("batch_size", batch_size, least=1)
        self._seed = whole_number("seed", seed, least=0)
        self._moves_per_iter = whole_number("moves_per_iter", moves_per_iter, least=1)
        self._max_iters = whole_number("max_iters", max_iters, least=1)
        self._batches = None if batches is None else whole_number("batches", batches, least=1)
        self._threads = whole_number("threads", threads, least=1)
        if weights is not None and not callable(weights):
            raise SetupTypeError("weights must be a function that returns the current weights.")
        self._weights, self._timeout = weights, check_timeout(timeout)
        settings = ChannelSettings(
            peer_timeout=peer_timeout, token=token, ssl=ssl, shared_memory=shared_memory
        )
        if (token or ssl) and address is None and zmq_address is not None:
            raise SetupError(
                "token= and ssl= cannot guard zmq_address=. Remove them, or listen with address=."
            )

        self._tally = Tally(self._moves_per_iter)
        self._workers = self._dealers = None
        if address is not None:
            self._workers = WorkerPort(address, settings, self._tally, self._board_size)
        if zmq_address is not None:
            from training.sources.selfplay._dealers import DealerPort  # pyzmq is an extra.

            self._dealers = DealerPort(zmq_address, self._tally)
        self._is_live = address is not None or zmq_address is not None

        self._records: list[Path | Game] | None = None
        self._blocks: dict[int, Block] = {}
        self._skipped = 0
        self._iteration = 0
        self._epoch_offset: int | None = -1  # None: the next epoch is the iteration of `load`.
        self._pass: IterationPass | None = None
        self._pool: Threads | None = None
        self._was_entered = False
        self._changing = asyncio.Lock()
        self._resources = contextlib.AsyncExitStack()

    @classmethod
    def from_records(
        cls,
        records: _PathLike | Iterable[_PathLike | Game],
        *,
        board_size: int,
        batch_size: int,
        seed: int = 0,
        batches: int | None = None,
        threads: int = 2,
    ) -> Self:
        """Return a loader whose every pass draws from all of `records`, which entering reads.

        Entering raises FileNotFoundError for records that are not there, and DataError if no game
        in the files can be used.

        Args:
            records: an SGF file of any name, a folder of `*.sgf` files, or a list of such paths
                and of `Game` objects.
            board_size, batch_size, seed, threads: as for the class.
            batches: the batches in a pass. By default it has as many rows as the games have moves.
        """
        loader = cls(
            "",
            board_size=board_size,
            batch_size=batch_size,
            seed=seed,
            batches=batches,
            threads=threads,
        )
        items = [records] if isinstance(records, str | os.PathLike) else records
        loader._records = [item if isinstance(item, Game) else Path(item) for item in items]
        return loader

    @property
    def address(self) -> str | None:
        """Where each `SelfPlayWorker` connects, with the port that was bound."""
        return None if self._workers is None else self._workers.address

    @property
    def zmq_address(self) -> str | None:
        """Where DEALER workers connect, with the port that was bound."""
        return None if self._dealers is None else self._dealers.address

    @property
    def iteration(self) -> int:
        """The iteration of the next pass."""
        return self._iteration

    @property
    def positions(self) -> int:
        """How many positions the window holds."""
        return sum(map(len, self._blocks.values()))

    @property
    def skipped_games(self) -> int:
        """How many bad games were left out so far. A file that is not SGF counts as one."""
        return self._skipped

    def __len__(self) -> int:
        moves = self._moves_per_iter if self._records is None else self.positions
        return self._batches or max(1, moves // self._batch_size)

    async def __aenter__(self) -> Self:
        """Raises OSError if an address cannot be bound. Cancelling it leaves nothing open."""
        if self._was_entered:
            raise RuntimeError("a SelfPlayLoader is entered once; make a new one.")
        self._was_entered = True
        async with contextlib.AsyncExitStack() as resources:
            pool = await resources.enter_async_context(Threads(self._threads))
            if workers := self._workers:
                resources.push_async_exit(lambda _kind, error, _trace: workers.close(error))
                await workers.open()
            if self._dealers:
                resources.push_async_callback(self._dealers.close)
                await self._dealers.open()
            if (records := self._records) is not None:
                self._blocks = {0: await self._pack("the records", lambda: records, scan_games)}
            self._pool, self._resources = pool, resources.pop_all()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        self._pool = None
        self._end_pass()
        self._tally.fail(RuntimeError("the SelfPlayLoader closed while it waited for games."))
        await self._resources.__aexit__(*exception)

    def __aiter__(self) -> AsyncIterator[BatchArrays]:
        return IterationPass(self._begin, self._open_pool(), ahead=2 * self._threads)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration. `EpochRunner` calls it, so a resumed run refills the window.

        Args:
            epoch: epoch 1 is iteration 0, unless `load` has chosen another.

        Raises:
            SetupError: the iteration would be negative.
        """
        if self._epoch_offset is None:
            self._epoch_offset = self._iteration - epoch
        self._iteration = whole_number("the iteration", epoch + self._epoch_offset, least=0)

    async def load(self, folder: _PathLike, iteration: int) -> None:
        """Make `iteration` the next: fill the window from `folder`, and tell the workers.

        Later passes read the loader's own folder. No batch is drawn. If it fails or is
        cancelled, the window stays as it was.

        Args:
            folder: holds the games of the earlier iterations.
            iteration: the one that the next pass plays. Workers that join later hear of it too.

        Raises:
            FileNotFoundError: one of the `max_iters - 1` iterations before it has no file.
            DataError: one of them has no usable game.
        """
        iteration = whole_number("iteration", iteration, least=0)
        self._open_pool()
        if self._records is not None:
            raise SetupError("a loader made by from_records has no iterations to load.")
        async with self._changing:
            blocks = {i: await self._read(Path(folder), i) for i in self._before(iteration)}
            self._announce(iteration)
            self._end_pass()
            self._blocks, self._iteration, self._epoch_offset = blocks, iteration, None

    async def _begin(self, new: IterationPass) -> Draws:
        async with self._changing:
            self._end_pass()
            iteration = self._iteration
            if self._records is None:
                await self._move_window(iteration)
            self._open_pool()
            window = PositionWindow([self._blocks[i] for i in sorted(self._blocks)])
            self._pass, self._iteration = new, iteration + 1
            return Draws(window, iteration, self._seed, self._batch_size, len(self))

    async def _move_window(self, iteration: int) -> None:
        began = time.monotonic()
        self._announce(iteration)
        kept = self._before(iteration)
        self._blocks = {i: block for i, block in self._blocks.items() if i in kept}
        for missing in (i for i in kept if i not in self._blocks):
            self._blocks[missing] = await self._read(self._folder, missing)
        # A node that has reported nothing may be in the middle of writing its file.
        nodes = await self._tally.wait_until_full(self._timeout) if self._is_live else None
        played = time.monotonic()
        try:
            self._blocks[iteration] = await self._read(self._folder, iteration, nodes)
        except (DataError, FileNotFoundError):
            if self._is_live:  # Or it would stay full, and no later pass could get other games.
                self._tally.restart()
            raise
        _log.info(
            "iteration loaded",
            iteration=iteration,
            moves=len(self._blocks[iteration]),
            positions=self.positions,
            selfplay_seconds=round(played - began, 3) if self._is_live else 0.0,
            loading_seconds=round(time.monotonic() - (played if self._is_live else began), 3),
        )

    def _before(self, iteration: int) -> range:
        """The earlier iterations that share the window with `iteration`."""
        return range(max(0, iteration + 1 - self._max_iters), iteration)

    def _announce(self, iteration: int) -> None:
        if self._is_live:
            # A copy, because a late worker is sent it after training has changed the model.
            weights = None if self._weights is None else copy.deepcopy(self._weights())
            self._tally.announce(iteration, weights)

    async def _read(
        self, folder: Path, iteration: int, nodes: Collection[int] | None = None
    ) -> Block:
        return await self._pack(
            f"iteration {iteration}",
            lambda: [*iteration_files(folder, iteration, nodes)],
            scan_whole_games,
        )

    async def _pack(self, what: str, find: Callable[[], list[Path | Game]], scan: Scan) -> Block:
        packer = Packer(self._board_size, scan)
        block = await run_stoppable(lambda stop: packer.pack(what, find(), stop))
        self._skipped += packer.skipped
        return block

    def _end_pass(self) -> None:
        if self._pass is not None:
            self._pass.end()
            self._pass = None

    def _open_pool(self) -> Threads:
        if self._pool is None:
            raise RuntimeError("use a SelfPlayLoader inside `async with`.")
        return self._pool
