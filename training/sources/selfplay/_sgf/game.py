"""The main line of one Go record: as it is read, and as self-play writes it."""

import math
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import groupby
from operator import itemgetter

import numpy as np
from numpy.typing import ArrayLike, NDArray

from training.sources.selfplay._board import MAX_SIZE, MIN_SIZE, Board
from training.sources.selfplay._sgf.properties import RecordError, point_names, search_ids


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


def format_game(
    size: int,
    komi: float,
    moves: ArrayLike,
    *,
    result: float | None,
    visits: ArrayLike | None = None,
    values: ArrayLike | None = None,
    rewards: ArrayLike | None = None,
    colors: ArrayLike | None = None,
) -> str:
    """Return one game as a line of SGF. Numbers are written without an exponent.

    Args:
        size: the lines of the board, from 2 to 25.
        komi: the points that white is given.
        moves: each is `row * size + column` from the top left, or `size * size` for a pass.
        result: black's margin or just its sign, 0 for a draw, or None if there is no result.
        visits: the search's counts, as a row of size² + 1 for each move, numbered as moves are.
        values, rewards: a number for each move. One that is not finite is left out.
        colors: who made each move, 1 for black and -1 for white. By default they take turns, and
            black starts.

    Raises:
        ValueError: an argument has the wrong shape, or a move is off the board.
    """
    _check_forms(size, moves, result, colors, {"values": values, "rewards": rewards})
    played = np.asarray(moves, np.int64).tolist()
    if not all(0 <= move <= size * size for move in played):
        raise ValueError(f"a move is off the board; use moves from 0 to {size * size}")
    sides = np.resize([1, -1], len(played)) if colors is None else np.asarray(colors)
    names = point_names(size)
    columns = [
        [
            f";{'B' if side == 1 else 'W'}[{names[move]}]"
            for side, move in zip(sides.tolist(), played, strict=True)
        ]
    ]
    if visits is not None and played:
        columns.append(_visit_properties(visits, size))
        if len(columns[-1]) != len(played):
            raise ValueError(f"visits must have a row for each of the {len(played)} moves")
    for name, numbers in (("V", values), ("R", rewards)):
        if numbers is not None:
            columns.append(
                [_real_property(name, number) for number in np.asarray(numbers).tolist()]
            )
    nodes = "".join(map("".join, zip(*columns, strict=True)))
    root = f"SZ[{size}]{_real_property('KM', komi)}{_result_property(result)}"
    return f"(;GM[1]FF[4]CA[UTF-8]{root}{nodes})\n"


def _check_forms(
    size: int,
    moves: ArrayLike,
    result: float | None,
    colors: ArrayLike | None,
    numbers: dict[str, ArrayLike | None],
) -> None:
    """Refuse what would otherwise be written as another game than the one meant."""
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise ValueError(f"size must be from {MIN_SIZE} to {MAX_SIZE}, not {size}")
    played = np.asarray(moves)
    if played.ndim != 1 or (played.size and played.dtype.kind not in "iu"):
        raise ValueError("moves must be whole numbers: row * size + column, or size² for a pass")
    if result is not None and (
        np.asarray(result).dtype.kind not in "iuf" or not np.isfinite(result)
    ):
        raise ValueError(f"result must be black's margin as a number, or None, not {result!r}")
    for name, given in {"colors": colors, **numbers}.items():
        if given is not None and np.shape(given) != played.shape:
            raise ValueError(f"{name} must have one number for each of the {len(played)} moves")
    if colors is not None and not set(np.asarray(colors).tolist()) <= {1, -1}:
        raise ValueError("colors must be 1 for black and -1 for white")


def _visit_properties(visits: ArrayLike, size: int) -> list[str]:
    table, ids = np.asarray(visits), search_ids(size)
    if table.shape[1:] != (len(ids),) or not (np.isfinite(table) & (table >= 0)).all():
        raise ValueError(f"visits must have {len(ids)} finite counts for each move, none negative")
    rows = (
        ",".join([f"{ids[move]}:{_real(count, 9)}" for move, count in enumerate(row) if count])
        for row in table.tolist()
    )
    return [f"P[{row}]" if row else "" for row in rows]


def _result_property(result: float | None) -> str:
    if result is None:
        return ""
    return f"RE[{'B' if result > 0 else 'W'}+{_real(abs(result))}]" if result else "RE[0]"


def _real_property(name: str, number: float) -> str:
    return f"{name}[{_real(number)}]" if math.isfinite(number) else ""


def _real(number: float, digits: int = 6) -> str:
    """SGF's numbers have no exponent."""
    text = f"{number:.{digits}g}"
    return f"{Decimal(text):f}" if "e" in text else text
