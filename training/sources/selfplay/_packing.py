"""From records to a block of the window, leaving out the games that cannot be used."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from aionet._internal import get_logger
from training._errors import DataError, SetupError
from training.sources._threads import Stop
from training.sources.selfplay._folder import record_files
from training.sources.selfplay._sgf import Game
from training.sources.selfplay._window import Block

_log = get_logger(__name__)

_CAUSES_SHOWN = 3

Scan = Callable[..., Iterator[Game | DataError]]


class Packer:
    """Makes one block. It blocks, so it belongs on a thread."""

    def __init__(self, board_size: int, scan_file: Scan, stop: Stop) -> None:
        self.skipped = 0
        self._causes: list[ValueError] = []
        self._board_size, self._scan_file, self._stop = board_size, scan_file, stop

    def pack(self, what: str, records: Sequence[Path | Game]) -> Block:
        """Refuse `records`, which messages call `what`, if they have no usable move."""
        block = Block(self._board_size, self._good(self._scan(records)))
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

    def _good(self, games: Iterable[Game | ValueError]) -> Iterator[Game]:
        for game in games:
            self._stop.check()
            if isinstance(game, Game):
                yield game
                continue
            self.skipped += 1
            if len(self._causes) < _CAUSES_SHOWN:
                self._causes.append(game)
