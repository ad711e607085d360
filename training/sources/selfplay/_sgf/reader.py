"""Finds the games in a file, and says where each fault is."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator

import numpy as np

from training._errors import DataError
from training.sources.selfplay._sgf import properties
from training.sources.selfplay._sgf.encoding import with_ascii_syntax
from training.sources.selfplay._sgf.game import Game
from training.sources.selfplay._sgf.handicap import handicap_layouts
from training.sources.selfplay._sgf.properties import RecordError, parse_moves, parse_setup
from training.sources.selfplay._sgf.search import parse_reals, parse_visits
from training.sources.selfplay._sgf.tree import MainLine

MAX_FILE_BYTES = 1 << 30

# Stricter than "(;", so that prose around a tree does not start a game.
_TREE_START = re.compile(
    rb"""\( \s*+ (?:
          ; [^()\[\]]*+ \[
        | ; \s*+ \)                                                   # the smallest game
        | ; [\s;]*+ (?:\([\s;]*+){1,100}+ (?:A?[BW]|C)\[              # an empty root
        | [A-Z]++ \[ [^\]]{0,1000}+ \] \s*+ (?: ; | [A-Z]*+\[ )       # no first semicolon
    )""",
    re.VERBOSE,
)
_STRAY_MOVE = re.compile(rb"[\s)]*+;\s*+[BW]\[")


def read_games(path: str | os.PathLike[str]) -> list[Game]:
    """The main lines of the Go games in an SGF file. Records of other games are left out.

    Args:
        path: the file, in any encoding that docs/reference/go-records.md names.

    Raises:
        DataError: the file is not SGF, is past a limit, or has a move off the board or onto a
            stone. It names the file, the game and the move.
        OSError: the file cannot be read.
    """
    games = []
    for game in scan_games(path):
        if isinstance(game, DataError):
            raise game
        games.append(game)
    return games


def scan_games(
    path: str | os.PathLike[str], *, size: int | None = None
) -> Iterator[Game | DataError]:
    """Each Go game in a file, or its error. With `size`, a game of another size is an error."""
    with open(path, "rb") as file:
        fits = os.fstat(file.fileno()).st_size <= MAX_FILE_BYTES
        data = file.read() if fits else None
    if data is None:
        yield DataError(
            f"{os.fspath(path)}: the file is larger than {MAX_FILE_BYTES:,} bytes; "
            "split it into smaller collections",
            os.fspath(path),
        )
    else:
        yield from scan_bytes(data, os.fspath(path), size)


def scan_bytes(
    data: bytes, source: str, size: int | None, *, must_close: bool = False
) -> Iterator[Game | DataError]:
    """As `scan_games`, with `source` in place of the file's name.

    With `must_close`, a game that lacks its `)` is an error.
    """
    data = with_ascii_syntax(data)
    number = 0
    for number, line in enumerate(_main_lines(data), 1):
        try:
            if must_close and not line.closed:
                raise RecordError("it is cut off; write another name and rename it", None)
            _check_syntax(line, data)
            if properties.is_go(line.header):
                yield _build_game(line, size)
        except RecordError as error:
            move = "" if error.move is None else f", move {error.move}"
            yield DataError(f"{source}: game {number}{move}: {error}", source)
    if number == 0:
        yield DataError(
            f"{source}: not an SGF file, since it has no game tree such as (;SZ[9];B[ee]); "
            "unpack it or export it as SGF",
            source,
        )


def _main_lines(data: bytes) -> Iterator[MainLine]:
    position, has_unclosed_tree = 0, False
    while found := _TREE_START.search(data, position):
        line = MainLine(data, found.start(), has_unclosed_tree)
        if not line.closed and not has_unclosed_tree:
            # The games that follow it looked like its variations, so read it again.
            has_unclosed_tree = True
            continue
        yield line
        position = line.end


def _check_syntax(line: MainLine, data: bytes) -> None:
    if line.error is not None:
        raise RecordError(line.error, line.error_move)
    if _STRAY_MOVE.match(data, line.end):
        raise RecordError(
            "moves follow the game's closing parenthesis; remove it", len(line.moves) + 1
        )


def _build_game(line: MainLine, wanted_size: int | None) -> Game:
    size = properties.board_size(line.header)
    if wanted_size not in (None, size):
        raise RecordError(
            f"its board is {size}x{size}, not {wanted_size}x{wanted_size}; "
            "remove the game or change board_size"
        )
    moves = parse_moves(line.moves, line.colors, size)
    before, colors, points = np.array(parse_setup(line.setup, size), np.int32).reshape(-1, 3).T
    visit_offsets, visit_moves, visit_counts = parse_visits(line.visits, size)
    game = Game(
        size=size,
        komi=properties.komi(line.header),
        winner=properties.winner(line.header),
        moves=np.array(moves, np.int16),
        colors=np.array(line.colors, np.int8),
        _setup_points=points.astype(np.int16),
        _setup_colors=colors.astype(np.int8),
        _setup_before=before.copy(),
        _visit_offsets=visit_offsets,
        _visit_moves=visit_moves,
        _visit_counts=visit_counts,
        values=parse_reals(line.values),
        rewards=parse_reals(line.rewards),
    )
    if not len(points) and line.colors[:1] == [-1]:
        for layout in handicap_layouts(line.header, size):
            with contextlib.suppress(RecordError):  # a move shows that they stood elsewhere
                return _checked(_with_black_stones(game, layout))
    return _checked(game)


def _with_black_stones(game: Game, points: list[int]) -> Game:
    return dataclasses.replace(
        game,
        _setup_points=np.array(points, np.int16),
        _setup_colors=np.ones(len(points), np.int8),
        _setup_before=np.zeros(len(points), np.int32),
    )


def _checked(game: Game) -> Game:
    game.final_board()  # refuses a move onto a stone
    return game
