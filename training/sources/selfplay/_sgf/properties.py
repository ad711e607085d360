"""What the values of properties mean: GM, SZ, KM and RE at the root, and the names of points.

The board counts rows from the top, and MiniZero's ids from the bottom.
"""

import math
import re
from functools import cache
from string import ascii_lowercase

from training.sources.selfplay._board import MAX_SIZE, MIN_SIZE
from training.sources.selfplay._sgf.tree import MAX_SETUP

_SHOWN_BYTES = 40
_DEFAULT_SIZE = 19
_RESULT_BYTES = 200
_LARGEST_WITH_TT_PASS = 19
_SETUP_NAMES = {1: "AB", -1: "AW", 0: "AE"}

_GO = re.compile(rb"0*1|go(?:_\d+x\d+)?", re.IGNORECASE)
_SIZE = re.compile(rb"\+?(\d{1,9})(?:\s*[:xX*]\s*(\d{1,9}))?")
_NUMBER = re.compile(rb"[+-]?(?:\d++(?:[.,]\d*+)?|[.,]\d++)(?:[eE][+-]?\d++)?")

_WON = re.compile(r"(b|w)(?:lack|hite)?\s*(?:[+\uff0b]|$|wins?\b|won\b)")
_DRAWN = re.compile(r"(?:draw|jigo|tie|d$)|.*(?:持碁|ジゴ|引き?分|和棋|和局|무승부)")
_SIDE = re.compile(r"[黒黑흑白백]")
_VERDICT = re.compile(r"[勝胜승贏赢負负敗败패輸输]")
_RESULT_ENCODINGS = ("utf-8", "cp932", "gb18030", "cp949", "cp950", "euc_jp")


class RecordError(Exception):
    """A fault in one game, before the reader adds the file and the game's number.

    `move` counts from 1, and is None for a fault of the whole game.
    """

    def __init__(self, cause: str, move: int | None = None) -> None:
        super().__init__(cause)
        self.move = move


def shown(name: str, value: bytes) -> str:
    """A property, short and safe to print."""
    text = repr(value[:_SHOWN_BYTES].decode("utf-8", "replace"))[1:-1]
    return f"{name}[{text}{'...' if len(value) > _SHOWN_BYTES else ''}]"


def is_go(header: dict[str, bytes]) -> bool:
    return _GO.fullmatch(header.get("GM", b"1")) is not None


def board_size(header: dict[str, bytes]) -> int:
    if "SZ" not in header:
        return _DEFAULT_SIZE
    if found := _SIZE.fullmatch(header["SZ"]):
        columns, rows = int(found[1]), int(found[2] or found[1])
        if columns == rows and MIN_SIZE <= rows <= MAX_SIZE:
            return rows
    raise RecordError(
        f"{shown('SZ', header['SZ'])} is not supported; "
        f"use a square board of size {MIN_SIZE} to {MAX_SIZE}"
    )


def komi(header: dict[str, bytes]) -> float:
    """The number that KM starts with, or 0. No sample depends on it, so it refuses no game."""
    found = _NUMBER.match(header.get("KM", b""))
    number = _to_float(found[0]) if found else 0.0
    half = 0.5 if header.get("KM", b"").endswith("半".encode()) else 0.0
    return number + half if math.isfinite(number) else 0.0


def winner(header: dict[str, bytes]) -> int | None:
    result = header.get("RE", b"")[:_RESULT_BYTES]
    if _NUMBER.fullmatch(result):
        margin = _to_float(result)
        return (margin > 0) - (margin < 0)
    for encoding in _RESULT_ENCODINGS:
        side = _winner_in_words(result.decode(encoding, "replace").lower())
        if side is not None or result.isascii():
            return side
    return None


def _winner_in_words(result: str) -> int | None:
    if found := _WON.match(result):
        return 1 if found[1] == "b" else -1
    if _DRAWN.match(result):
        return 0
    sides, verdicts = _SIDE.findall(result), _VERDICT.findall(result)
    if len(sides) != 1 or len(verdicts) != 1:
        return None
    side = 1 if sides[0] in "黒黑흑" else -1
    return side if verdicts[0] in "勝胜승贏赢" else -side


def _to_float(text: bytes) -> float:
    return float(text.replace(b",", b"."))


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
