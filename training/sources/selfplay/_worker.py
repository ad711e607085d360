"""The worker's side of self-play: hear of models, and hand in games."""

import asyncio
import contextlib
import copy
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from ssl import SSLContext
from typing import Any, Self

from aionet._internal import (
    CONNECT_TIMEOUT,
    PEER_TIMEOUT,
    ChannelSettings,
    Conversation,
    Signal,
    Visit,
    locked,
    on_thread,
    replacing,
)
from training._errors import DataError, SetupError, whole_number
from training.sources.selfplay._coordinator import SERVICE
from training.sources.selfplay._folder import file_name, scan_whole_games
from training.sources.selfplay._sgf import Game
from training.sources.selfplay._sgf.reader import scan_bytes


@dataclass(frozen=True, eq=False)
class Model:
    """What plays in `iteration`. `weights` is None if the learner gives none."""

    iteration: int
    board_size: int
    weights: Any


class SelfPlayWorker:
    """Hears of each new model from a live `SelfPlayLoader`, and hands in the games that it plays.

    It reports the games that are already in its file, so a restart of either side loses none.

    Entering raises TimeoutError if no learner answers, `aionet.Error` if the learner refuses the
    token or TLS fails, and SetupError if the node is taken. Cancelling it leaves nothing open.

    Args:
        address: the loader's.
        folder: the loader's own folder, on a disk that both see.
        node: this worker's number, from 0. A lock on `.node-<node>.lock` in the folder refuses a
            second live worker with the same number.
        connect_timeout, peer_timeout, token, ssl, shared_memory: as for `aionet.Sender`.
    """

    def __init__(
        self,
        address: str,
        folder: str | os.PathLike[str],
        *,
        node: int,
        connect_timeout: float = CONNECT_TIMEOUT,
        peer_timeout: float = PEER_TIMEOUT,
        token: str | None = None,
        ssl: SSLContext | None = None,
        shared_memory: bool = True,
    ) -> None:
        settings = ChannelSettings(
            connect_timeout=connect_timeout,
            peer_timeout=peer_timeout,
            token=token,
            ssl=ssl,
            shared_memory=shared_memory,
        )
        # It has no name: the learner would keep a killed worker's name from its successor.
        self._visit = Visit(address, settings, SERVICE)
        self._folder = Path(folder)
        self._node = whole_number("node", node, least=0)
        self._model: Model | None = None  # None while no games are wanted.
        self._counted: Model | None = None
        self._moves = 0
        self._ending: Exception | None = None
        self._is_open = False
        self._changed = Signal()
        self._file_lock = asyncio.Lock()
        self._resources = contextlib.ExitStack()

    async def __aenter__(self) -> Self:
        if self._is_open or self._ending is not None:
            raise RuntimeError("a SelfPlayWorker is entered once; make a new one.")
        try:
            await on_thread(self._claim_node)
            conversation = await self._visit.open()
        except BaseException:
            self._resources.close()
            raise
        self._is_open = True
        conversation.tasks.spawn(self._listen(conversation))
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._is_open = False
        self._end(RuntimeError("this SelfPlayWorker has closed; use it inside `async with`."))
        with self._resources:
            await self._visit.close(error)  # The games are on disk, so it can lose nothing.

    async def wait_for_model(self) -> Model:
        """Return the model to play with: at once, unless the learner is training.

        It is the same object until there is a new one. Cancelling it has no effect.

        Raises:
            aionet.PeerLost: the learner has closed or died.
        """
        async with self._file_lock:
            return await self._catch_up()

    async def submit(self, sgf: str) -> None:
        """Add finished games to this node's file, and report their moves.

        While the learner trains it waits, and they go to the next iteration. If it is
        cancelled, the file has all of them or none.

        Args:
            sgf: one or more games, as `format_game` writes them. Each call copies the node's
                file, so hand in many at once.

        Raises:
            ValueError: `sgf` is not whole, legal games of the learner's size. Nothing was written.
            aionet.PeerLost: the learner has closed or died.
        """
        if not isinstance(sgf, str):
            raise TypeError(f"sgf must be text, as format_game gives, not {type(sgf).__name__}.")
        text = sgf.encode()
        games = await on_thread(lambda: _whole_games(text)) if text else []
        async with self._file_lock:
            model = await self._catch_up()
            if sizes := {game.size for game in games} - {model.board_size}:
                raise ValueError(
                    f"the submitted text has a game of size {min(sizes)}, but the learner's "
                    f"board_size is {model.board_size}. Nothing was written."
                )
            if games:
                self._counted = None  # If this is cut short, only the file knows the count.
                await on_thread(lambda: _append(self._path(model), text))
                self._counted, self._moves = model, self._moves + _moves(games)
                await self._report(model)

    async def _catch_up(self) -> Model:
        """Wait for an open iteration, and report what an earlier life has played in it."""
        if not self._is_open and self._ending is None:
            raise RuntimeError("use a SelfPlayWorker inside `async with`.")
        # One turn reads the socket, and the next lets the listening task take the message.
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        while self._ending is None:
            if self._model is None:
                await self._changed.wait()
            elif self._model is self._counted:
                return self._model
            else:
                await self._count(self._model)
        raise copy.copy(self._ending)

    async def _count(self, model: Model) -> None:
        self._moves = await on_thread(lambda: _moves_in(self._path(model), model.board_size))
        await self._report(model)
        self._counted = model

    async def _report(self, model: Model) -> None:
        report = {"node": self._node, "iteration": model.iteration, "moves": self._moves}
        conversation = self._visit.conversation
        await conversation.until_idle()
        conversation.channel.check_open()
        conversation.post(report)

    async def _listen(self, conversation: Conversation) -> None:
        self._end(await conversation.run(self._hear))

    def _hear(self, news: dict[str, Any]) -> None:
        model = Model(news["iteration"], news["board_size"], news["weights"])
        self._model = model if news["open"] else None
        self._changed.notify()

    def _end(self, error: Exception) -> None:
        self._ending = self._ending or error
        self._changed.notify()

    def _path(self, model: Model) -> Path:
        return self._folder / file_name(model.iteration, self._node)

    def _claim_node(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._resources.enter_context(locked(self._folder / f".node-{self._node}.lock"))
        except BlockingIOError:
            raise SetupError(
                f"node {self._node} is already writing to {self._folder}; "
                "give each worker its own node=."
            ) from None


def _whole_games(text: bytes) -> list[Game]:
    games = []
    for game in scan_bytes(text, "the submitted text", None, must_close=True):
        if isinstance(game, DataError):
            raise ValueError(str(game))  # An argument is at fault, and no file.
        games.append(game)
    if not games:
        raise ValueError("the submitted text has no game of Go. Write it with format_game.")
    return games


def _moves(games: Iterable[Game | DataError]) -> int:
    return sum(len(game.moves) for game in games if isinstance(game, Game))


def _moves_in(path: Path, size: int) -> int:
    """Count only the games that the learner will use."""
    return _moves(scan_whole_games(path, size=size)) if path.exists() else 0


def _append(path: Path, text: bytes) -> None:
    """Grow a copy and rename it, so that nobody ever sees half a game."""
    with replacing(path) as draft:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as earlier:
            shutil.copyfileobj(earlier, draft)
        draft.write(text)
