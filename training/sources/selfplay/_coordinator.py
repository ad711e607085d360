"""The learner's side of self-play: which iteration wants games, and who has played how many."""

import reprlib
from typing import Any

from aionet._internal import ChannelSettings, Conversation, Host, Signal, get_logger, time_limit

_log = get_logger(__name__)

SERVICE = "selfplay"
_REPORT_KEYS = ("node", "iteration", "moves")


class Tally:
    """The reports of one iteration at a time, whichever protocol brought them."""

    def __init__(self, moves_per_iter: int) -> None:
        self.iteration: int | None = None
        self.is_open = False
        self.weights: Any = None
        self.moves: dict[int, int] = {}
        self.version = 0  # Counts the changes that workers must hear of.
        self.restarts = 0
        self.changed = Signal()
        self._moves_per_iter = moves_per_iter
        self._early: dict[int, tuple[int, int]] = {}  # A node's last (iteration, moves).
        self._failure: Exception | None = None

    def announce(self, iteration: int, weights: Any) -> None:
        if iteration != self.iteration:
            self.moves = {node: n for node, (i, n) in self._early.items() if i == iteration}
            self._early = {node: last for node, last in self._early.items() if last[0] > iteration}
        self.iteration, self.weights = iteration, weights
        self._set_open(not self._is_full())

    def report(self, node: int, iteration: int, moves: int) -> None:
        """A count replaces the node's last, so a repeat or a restart counts nothing twice."""
        if not moves:
            return
        if self.iteration is None or iteration > self.iteration:
            self._early[node] = iteration, moves
        elif iteration < self.iteration or not self.is_open:
            _log.debug("report came too late", node=node, iteration=iteration)
        else:
            self.moves[node] = moves
            if self._is_full():
                self._set_open(False)

    def restart(self) -> None:
        """Ask for this iteration again, because the games that were reported are of no use."""
        self.moves = {}
        self.restarts += 1
        self._set_open(True)

    def fail(self, error: Exception) -> None:
        self._failure = error
        self.changed.notify()

    async def wait_until_full(self, timeout: float | None) -> set[int]:
        """Return the nodes that have games. Cancelling it keeps the reports so far.

        Raises:
            TimeoutError: they did not report enough within `timeout` seconds.
        """
        async with time_limit(timeout, self._progress):
            while self.is_open and self._failure is None:
                await self.changed.wait()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        return set(self.moves)

    def _is_full(self) -> bool:
        return sum(self.moves.values()) > self._moves_per_iter

    def _set_open(self, is_open: bool) -> None:
        self.is_open = is_open
        self.version += 1
        self.changed.notify()

    def _progress(self) -> str:
        return (
            f"iteration {self.iteration} needs more than {self._moves_per_iter} moves, and "
            f"{len(self.moves)} worker(s) reported {sum(self.moves.values())}. "
            "Check that the workers are running."
        )


def ignore_malformed(peer: object, report: object) -> None:
    _log.warning("malformed report ignored", peer=reprlib.repr(peer), report=reprlib.repr(report))


class WorkerPort(Host):
    """Serves `SelfPlayWorker`s. Each has tasks of its own, so none can hold up another."""

    def __init__(
        self, address: str, settings: ChannelSettings, tally: Tally, board_size: int
    ) -> None:
        super().__init__(address, settings, SERVICE, self._listen)
        self._tally, self._board_size = tally, board_size

    async def _listen(self, conversation: Conversation) -> None:
        peer = conversation.channel.name
        conversation.tasks.spawn(self._tell(conversation))
        ending = await conversation.run(lambda report: self._take(peer, report))
        _log.info("worker left", peer=peer, cause=str(ending))

    def _take(self, peer: str, report: Any) -> None:
        numbers = [report.get(key) if isinstance(report, dict) else None for key in _REPORT_KEYS]
        valid = [number for number in numbers if type(number) is int and number >= 0]
        if len(valid) == len(_REPORT_KEYS):
            self._tally.report(*valid)
        else:
            ignore_malformed(peer, report)

    async def _tell(self, conversation: Conversation) -> None:
        """Send only the latest state, so that a slow worker skips the models it has missed."""
        tally, told = self._tally, 0
        try:
            while True:
                while told == tally.version:
                    await tally.changed.wait()
                await conversation.until_idle()
                told = tally.version
                news = {
                    "iteration": tally.iteration,
                    "open": tally.is_open,
                    "board_size": self._board_size,
                    "weights": tally.weights if tally.is_open else None,
                }
                conversation.post(news)
        except (TypeError, ValueError) as error:
            error.add_note("The workers cannot be sent what weights= returned.")
            tally.fail(error)
