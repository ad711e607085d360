"""The main line of one Go record."""

from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from training.sources.selfplay._board import Board
from training.sources.selfplay._sgf.errors import RecordError
from training.sources.selfplay._sgf.points import point_names


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class Game:
    """The main line of a Go record, as `read_games` returns it.

    A move is `row * size + column`, with row 0 at the top, and `size * size` is a pass. Black is
    1 and white -1. `colors` says who made each move. `winner` is 0 for a draw and None if unknown.
    `values` and `rewards` hold each move's V and R, or NaN.
    """

    size: int
    komi: float
    winner: int | None
    moves: NDArray[np.int16]
    colors: NDArray[np.int8] = field(repr=False)
    values: NDArray[np.float32] = field(repr=False)
    rewards: NDArray[np.float32] = field(repr=False)
    # Set-up stone `i` is placed after `_setup_before[i]` moves, and colour 0 clears its point.
    _setup_points: NDArray[np.int16] = field(repr=False)
    _setup_colors: NDArray[np.int8] = field(repr=False)
    _setup_before: NDArray[np.int32] = field(repr=False)
    # The search for move `i` fills `_visit_offsets[i]:_visit_offsets[i + 1]` of the other two.
    _visit_offsets: NDArray[np.int64] = field(repr=False)
    _visit_moves: NDArray[np.int16] = field(repr=False)
    _visit_counts: NDArray[np.float32] = field(repr=False)

    def visits(self) -> NDArray[np.float32]:
        """The search's counts, as [moves, size² + 1]. A move without P has a row of zeros."""
        table = np.zeros((len(self.moves), self.size**2 + 1), np.float32)
        rows = np.repeat(np.arange(len(self.moves)), np.diff(self._visit_offsets))
        np.add.at(table, (rows, self._visit_moves), self._visit_counts)
        return table

    def final_board(self) -> NDArray[np.int8]:
        """The stones at the end, as [size, size]. Captures are removed, and dead stones stay."""
        board = Board(self.size)
        columns = (self._setup_before, self._setup_points, self._setup_colors)
        setup = zip(*(column.tolist() for column in columns), strict=True)
        for before, stones in groupby(setup, itemgetter(0)):
            self._play_until(board, before)
            colors = {point: color for _, point, color in stones}
            board.set_up(*([p for p in colors if colors[p] == color] for color in (1, -1, 0)))
        self._play_until(board, len(self.moves))
        return board.stones()

    def _play_until(self, board: Board, stop: int) -> None:
        try:
            board.replay(self.colors[board.moves : stop], self.moves[board.moves : stop])
        except ValueError:
            # A refused replay changes nothing, so halving finds the move.
            index = board.moves
            if stop - index > 1:
                self._play_until(board, (index + stop) // 2)
                self._play_until(board, stop)
            name = "B" if self.colors[index] == 1 else "W"
            point = point_names(self.size)[self.moves[index]]
            raise RecordError(
                f"{name}[{point}] is onto a stone; correct the move or remove the game", index + 1
            ) from None
