import random

import numpy as np
import pytest

from tests.training.sources.selfplay.rules_oracle import COLOURS, NAMES, Oracle, eight_ways
from training.sources.selfplay._board import Board, symmetries


@pytest.mark.parametrize(
    ("size", "games"), [(2, 500), (3, 800), (4, 500), (5, 300), (9, 30), (19, 2), (25, 1)]
)
def test_random_legal_games_agree_with_sgfmill(size, games):
    rng, kos = random.Random(size), 0
    for _ in range(games):
        board, oracle = Board(size), Oracle(size).board
        while board.passes < 2 and board.moves < 2 * size * size:
            move, ko = int(rng.choice(board.legal().nonzero()[0])), None
            if move < size * size:
                ko = oracle.play(*divmod(move, size), NAMES[board.to_play])
            board.play(move)
            assert board.stones().tolist() == [[COLOURS[c] for c in row] for row in oracle.board]
            assert board.ko == (ko and ko[0] * size + ko[1])
            kos += ko is not None
        assert board.area_score() == oracle.area_score()
    assert kos or size == 2


@pytest.mark.parametrize("size", [2, 3, 4, 5, 7])
def test_records_that_break_turns_ko_and_suicide_agree_with_sgfmill(size):
    rng, points = random.Random(size), size * size
    for _ in range(100 // size**2 * 2):
        board, oracle = Board(size), Oracle(size)
        for _ in range(3 * points):
            if rng.random() < 0.05:
                changed = rng.sample(range(points), rng.randint(1, points))
                board.set_up(changed[::3], changed[1::3], changed[2::3])
                oracle.set_up(changed[::3], changed[1::3], changed[2::3])
            colour = rng.choice([1, -1])
            move = rng.choice([*np.flatnonzero(oracle.stones() == 0).tolist(), points])
            board.replay([colour], [move])
            oracle.play(colour, move)
            legal = [oracle.is_legal(-colour, point) for point in range(points)]
            assert board.legal().tolist() == [*legal, True]
            assert np.array_equal(board.planes(), oracle.planes(-colour))
            assert board.area_score() == oracle.board.area_score()


def test_a_ko_is_refused_in_play_and_taken_in_a_record():
    board = Board(4)
    board.set_up([1, 4, 9], [2, 5, 7, 10])
    board.play(6)
    with pytest.raises(ValueError, match="5 is not a legal move"):
        board.play(5)
    board.replay([-1], [5])
    assert board.stones()[1].tolist() == [1, -1, 0, -1]


def test_an_eye_belongs_to_the_side_that_encloses_it():
    board = Board(3)
    board.set_up([1, 3], [5, 7])
    assert [point for point in range(-1, 11) if board.is_own_eye(point)] == [0]
    board.play(9)
    assert [point for point in range(-1, 11) if board.is_own_eye(point)] == [8]


@pytest.mark.parametrize("size", [2, 5, 25])
def test_a_copy_keeps_the_history_and_goes_its_own_way(size):
    board, rng = Board(size), random.Random(0)
    for _ in range(20):
        other, planes = board.copy(), board.planes()
        board.play(rng.choice(board.legal().nonzero()[0]))
        assert np.array_equal(other.planes(), planes)


@pytest.mark.parametrize("size", [2, 3, 9, 25])
def test_the_symmetries_are_the_rotations_and_reflections(size):
    table, points = symmetries(size), np.arange(size * size)
    expected = {tuple(each.ravel()) for each in eight_ways(points.reshape(size, size))}
    assert {tuple(row[:-1]) for row in table} == expected
    assert np.array_equal(table[0, :-1], points)
    assert (table[:, -1] == size * size).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda board: board.replay([-1, 1], [1, 0]), "move 3 is onto a stone"),
        (lambda board: board.replay([-1, 1], [1, 10]), "move 3 is off the board"),
        (lambda board: board.replay([-1], [-1]), "move 2 is off the board"),
        (lambda board: board.replay([-1], [2**32 + 1]), "move 2 is off the board"),
        (lambda board: board.replay([0], [1]), "move 2 has colour 0"),
        (lambda board: board.replay([1], [1, 2]), "1 colours for 2 moves"),
        (lambda board: board.set_up([1], [9]), "point 9 is off the board"),
        (lambda board: board.play(0), "not a legal move"),
        (lambda board: board.play(10), "not a legal move"),
        (lambda board: Board(1), "use 2 to 25"),
        (lambda board: Board(26), "use 2 to 25"),
    ],
)
def test_a_bad_call_says_why_and_changes_nothing(call, message):
    board = Board(3)
    board.play(0)
    before = board.planes()
    with pytest.raises(ValueError, match=message):
        call(board)
    assert np.array_equal(board.planes(), before)
