"""What the root properties GM, SZ, KM and RE mean."""

import math
import re

from training.sources.selfplay._board import MAX_SIZE, MIN_SIZE
from training.sources.selfplay._sgf.errors import RecordError, shown

_DEFAULT_SIZE = 19
_RESULT_BYTES = 200

_GO = re.compile(rb"0*1|go(?:_\d+x\d+)?", re.IGNORECASE)
_SIZE = re.compile(rb"\+?(\d{1,9})(?:\s*[:xX*]\s*(\d{1,9}))?")
_NUMBER = re.compile(rb"[+-]?(?:\d++(?:[.,]\d*+)?|[.,]\d++)(?:[eE][+-]?\d++)?")

_WON = re.compile(r"(b|w)(?:lack|hite)?\s*(?:[+\uff0b]|$|wins?\b|won\b)")
_DRAWN = re.compile(r"(?:draw|jigo|tie|d$)|.*(?:持碁|ジゴ|引き?分|和棋|和局|무승부)")
_SIDE = re.compile(r"[黒黑흑白백]")
_VERDICT = re.compile(r"[勝胜승贏赢負负敗败패輸输]")
_RESULT_ENCODINGS = ("utf-8", "cp932", "gb18030", "cp949", "cp950", "euc_jp")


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
