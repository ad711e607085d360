"""The names of points. The board counts rows from the top, and MiniZero's ids from the bottom."""

from functools import cache
from string import ascii_lowercase

from training.sources.selfplay._sgf.errors import RecordError, shown
from training.sources.selfplay._sgf.tree import MAX_SETUP

_LARGEST_WITH_TT_PASS = 19
_SETUP_NAMES = {1: "AB", -1: "AW", 0: "AE"}


@cache
def point_names(size: int) -> tuple[str, ...]:
    """The SGF name of each move, a pass last."""
    letters = ascii_lowercase[:size]
    return (*(column + row for row in letters for column in letters), "")


@cache
def search_ids(size: int) -> tuple[int, ...]:
    """MiniZero's id of each move, a pass last."""
    rows = reversed(range(size))
    return (*(row * size + column for row in rows for column in range(size)), size * size)


@cache
def _moves_by_name(size: int) -> dict[bytes, int]:
    moves = {name.encode(): move for move, name in enumerate(point_names(size))}
    moves |= {b"%d" % number: move for move, number in enumerate(search_ids(size))}
    moves[b"pass"] = size * size
    if size <= _LARGEST_WITH_TT_PASS:
        moves[b"tt"] = size * size
    return moves


def _tidy(text: bytes) -> bytes:
    """Mail wraps lines anywhere, and some old programs write capitals."""
    return text.translate(None, b" \t\r\n\\").lower()


def parse_moves(texts: list[bytes], colors: list[int], size: int) -> list[int]:
    known = _moves_by_name(size)
    moves = [known[text] if text in known else known.get(_tidy(text), -1) for text in texts]
    if -1 in moves:
        index = moves.index(-1)
        raise _off_board("B" if colors[index] == 1 else "W", texts[index], size, index + 1)
    return moves


def parse_setup(setup: list[tuple[int, int, bytes]], size: int) -> list[tuple[int, int, int]]:
    """For each stone: how many moves come before it, its colour and its point."""
    known = _moves_by_name(size)
    stones: list[tuple[int, int, int]] = []
    for before, color, text in setup:
        corners = [known.get(corner, -1) for corner in _tidy(text).split(b":", 1)]
        if corners == [size * size]:  # an empty list
            continue
        if not all(0 <= corner < size * size for corner in corners):
            raise _off_board(_SETUP_NAMES[color], text, size, before + 1)
        rows, columns = zip(*(divmod(corner, size) for corner in corners), strict=True)
        stones += [
            (before, color, row * size + column)
            for row in range(min(rows), max(rows) + 1)
            for column in range(min(columns), max(columns) + 1)
        ]
        if len(stones) > MAX_SETUP:
            raise RecordError(
                f"it has more than {MAX_SETUP:,} set-up stones; shorten the record", before + 1
            )
    return stones


def _off_board(name: str, text: bytes, size: int, move: int) -> RecordError:
    return RecordError(
        f"{shown(name, text)} is off the board, which is {size}x{size}; correct the point or SZ",
        move,
    )
