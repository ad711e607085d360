"""The SGF reader. A fault must be a located error, and a game must survive being written again."""

import numpy as np

from training.sources.selfplay._sgf import format_game
from training.sources.selfplay._sgf.reader import scan_bytes


def check(data):
    for game in scan_bytes(data, "input", None):
        if isinstance(game, ValueError):
            assert str(game).startswith(("input: game ", "input: not an SGF file"))
            assert str(game).isprintable()
        else:
            _check_game(game)


def _check_game(game):
    points = game.size**2
    assert ((game._setup_points >= 0) & (game._setup_points < points)).all()
    assert (np.diff(game._setup_before, prepend=0, append=len(game.moves)) >= 0).all()
    assert (game._visit_counts > 0).all()
    assert (game._visit_moves >= 0).all()
    visits = game.visits()
    if len(game._setup_points) or visits.max(initial=0) > 1e29:
        return
    text = format_game(
        game.size, game.komi, game.moves, result=game.winner, visits=visits, colors=game.colors
    )
    [again] = scan_bytes(text.encode(), "written", game.size)
    assert again.winner == game.winner
    assert np.array_equal(again.moves, game.moves)
    assert np.array_equal(again.colors, game.colors)
    assert np.array_equal(again.visits(), visits)


def seeds():
    yield b"(;GM[1]SZ[5]KM[7.5]RE[B+R];B[aa]P[20:3,25:1.5e-1]V[-0.25]R[1];W[];B[tt];W[ba];W[ab])"
    yield b"(;GM[go_3x3]RE[-1.0]SZ[3];B[4]P[4:9,0:1];W[9])(;GM[3])\n(;SZ[2:2];b[AA];W[pass]"
    yield b"text (a) (;SiZe[25]AB[aa:cc][yy](;AE[bb]AW[dd];White[tt](;B[ab])(;B[ee]))(;W[ff])))"
    yield b"(TE[x]\\r\\nPB[a[1]b]C[\\]\\\\];B[aa](;FF[4];B[aa];W[aa])(;(;B[cc]));W[dd]"
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp932", "gbk", "iso2022_jp"):
        yield "(;SZ[4]RE[白中押し勝ち]PB[ソ]C[ゾ也];B[aa]C[表])".encode(encoding)
