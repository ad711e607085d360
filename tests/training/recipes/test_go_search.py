import numpy as np
import pytest

from training._recipes.go._search import search, sensible_moves
from training._recipes.go.games import Games, RandomOpponent
from training._recipes.go.settings import GoSettings
from training.sources.selfplay import read_games
from training.sources.selfplay._board import Board

PASS = 25


def board_of(*rows):
    """X is black, which is to play."""
    board, text = Board(len(rows)), "".join(rows)
    board.set_up(*([point for point, c in enumerate(text) if c == stone] for stone in "XO"))
    return board


def network(*favourites):
    def evaluate(planes):
        logits = np.zeros((len(planes), planes[0, 0].size + 1), np.float32)
        logits[:, favourites] = 200
        return logits, np.zeros(len(planes), np.float32)

    return evaluate


def visits_of(board, evaluate, simulations=64, komi=7.5, **options):
    visits = search([board], evaluate, simulations=simulations, komi=komi, move_limit=75, **options)
    assert visits.sum() == simulations
    return visits[0]


@pytest.mark.parametrize("noise", [None, np.ones((1, 26))])
def test_search_neither_passes_nor_fills_an_eye_however_much_the_network_wants_to(noise):
    board = board_of(".X...", "XX...", ".....", ".....", ".....")
    visits = visits_of(board, network(0, PASS), noise=noise)
    assert visits[[0, 1, 5, 6, PASS]].tolist() == [0] * 5


def test_search_passes_when_only_own_eyes_and_suicides_are_left():
    board = board_of(".XXO.", "XXXOO", ".XXO.", "XXXOO", "XXXOO")
    assert visits_of(board, network(0))[PASS] == 64


@pytest.mark.parametrize("colour", [1, -1])
def test_search_finds_the_capture_that_wins_the_race(colour):
    # The two middle groups share their last liberty, 14.
    rows = (".XOXO.", "XXOXOO", "XO.XO.", "XOOXOO", "XXXOOO", ".X..OO")
    if colour == -1:
        rows = [row.translate(str.maketrans("XO", "OX")) for row in rows]
    board = board_of(*rows)
    if colour == -1:
        board.play(36)
    assert np.flatnonzero(sensible_moves([board])[0]).tolist() == [14, 32, 33]
    assert visits_of(board, network(), simulations=400, komi=0.5).argmax() == 14


def test_search_follows_the_value_of_the_player_to_move():
    def likes_the_centre(planes):
        logits, _ = network()(planes)
        return logits, 0.9 * (planes[:, 0, 2, 2] - planes[:, 1, 2, 2])

    assert visits_of(Board(5), likes_the_centre, simulations=400).argmax() == 12


def test_games_searched_together_get_the_visits_that_they_get_alone():
    boards = [Board(5), board_of(".XXO.", "XXXOO", ".XXO.", "XXXOO", "XX..O")]
    together = search(boards, network(), simulations=64, komi=7.5, move_limit=75)
    assert together.tolist() == [visits_of(board, network()).tolist() for board in boards]


def test_search_refuses_what_would_take_it_outside_its_arrays():
    with pytest.raises(ValueError, match="one size"):
        search([Board(5), Board(9)], network(), simulations=1, komi=0, move_limit=9)
    with pytest.raises(ValueError, match="logits"):
        visits_of(Board(5), lambda planes: (np.zeros((1, 25)), np.zeros(1)))
    with pytest.raises(ValueError, match="values that are finite"):
        visits_of(Board(5), lambda planes: (np.zeros((1, 26)), np.full(1, np.nan)))


def test_self_play_writes_legal_games_with_their_visits_and_winner(tmp_path):
    games = Games(GoSettings(parallel_games=8, simulations=4), np.random.default_rng(0))
    records = [record for _ in range(75) for record in games.advance(network(PASS))]
    (tmp_path / "a.sgf").write_text("".join(record.as_sgf(7.5) for record in records))
    written = read_games(tmp_path / "a.sgf")
    assert len(written) >= 8
    for game in written:
        board = Board(5)
        for move in game.moves.tolist():
            legal = np.flatnonzero(board.legal()[:PASS]).tolist()
            assert move in ([point for point in legal if not board.is_own_eye(point)] or [PASS])
            board.play(move)
        assert game.winner == np.sign(board.area_score() - 7.5)
        assert game.visits().sum() == 4 * len(game.moves)


@pytest.mark.parametrize(("komi", "wins"), [(7.5, 0), (25.5, 10), (-25.5, 11)])
def test_judge_lets_the_network_pass_and_gives_it_each_colour_in_turn(komi, wins):
    assert RandomOpponent(5, komi, np.random.default_rng(0)).wins(network(PASS), 21) == wins
