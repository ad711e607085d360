"""Games of Go, many at once: self-play, and the network against a random player."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from training._recipes.go._search import search, sensible_moves
from training._recipes.go.settings import GoSettings
from training.sources.selfplay._board import Board
from training.sources.selfplay._sgf import format_game

Floats = NDArray[np.float32]
Evaluate = Callable[[Floats], tuple[Floats, Floats]]

# Simple ko allows endless games, so both kinds have a limit.
_SELF_PLAY_MOVES_PER_POINT = 3
_RANDOM_MOVES_PER_POINT = 10
_GAMES_AT_ONCE = 200  # even, so that the colours alternate throughout
_NOISE_WEIGHT = 10  # Dirichlet's concentration, summed over the points


@dataclass
class PlayedGame:
    board: Board
    moves: list[int] = field(default_factory=list)
    visits: list[NDArray[np.int32]] = field(default_factory=list)

    def as_sgf(self, komi: float) -> str:
        lead = self.board.area_score() - komi
        return format_game(self.board.size, komi, self.moves, result=lead, visits=self.visits)


class Games:
    def __init__(self, settings: GoSettings, rng: np.random.Generator) -> None:
        self._settings = settings
        self._rng = rng
        self._move_limit = _SELF_PLAY_MOVES_PER_POINT * settings.size**2
        self._records = [PlayedGame(Board(settings.size)) for _ in range(settings.parallel_games)]

    def advance(self, evaluate: Evaluate) -> list[PlayedGame]:
        """Play one move in each game. Return those that have ended; new ones take their place."""
        visits, ended = self._search(evaluate), []
        moves = self._rng.multinomial(1, visits / visits.sum(1, keepdims=True)).argmax(1)
        for place, record in enumerate(self._records):
            board = record.board
            is_opening = board.moves < board.size**2 // 3
            move = int(moves[place] if is_opening else visits[place].argmax())
            board.play(move)
            record.moves.append(move)
            record.visits.append(visits[place])
            if board.passes >= 2 or board.moves >= self._move_limit:
                ended.append(record)
                self._records[place] = PlayedGame(Board(board.size))
        return ended

    def _search(self, evaluate: Evaluate) -> NDArray[np.int32]:
        settings, points = self._settings, self._settings.size**2
        return search(
            [record.board for record in self._records],
            evaluate,
            simulations=settings.simulations,
            komi=settings.komi,
            move_limit=self._move_limit,
            noise=self._rng.gamma(_NOISE_WEIGHT / points, size=(len(self._records), points + 1)),
        )


@dataclass(frozen=True)
class RandomOpponent:
    """Plays the network alone. It moves at random, but never fills its own eyes."""

    size: int
    komi: float
    rng: np.random.Generator

    def wins(self, evaluate: Evaluate, games: int) -> int:
        """Count the games that the likeliest legal move wins, with each colour in turn."""
        rounds = (min(_GAMES_AT_ONCE, games - done) for done in range(0, games, _GAMES_AT_ONCE))
        return sum(self._play_round(evaluate, count) for count in rounds)

    def _play_round(self, evaluate: Evaluate, games: int) -> int:
        seats = [(Board(self.size), -1 if game % 2 else 1) for game in range(games)]
        playing = seats
        for _ in range(_RANDOM_MOVES_PER_POINT * self.size**2):
            ours = [board for board, colour in playing if board.to_play == colour]
            theirs = [board for board, colour in playing if board.to_play != colour]
            if ours:
                logits, _values = evaluate(np.stack([board.planes() for board in ours]))
                _play_highest(ours, logits, np.stack([board.legal() for board in ours]))
            if theirs:
                allowed = sensible_moves(theirs)
                _play_highest(theirs, self.rng.random(allowed.shape, np.float32), allowed)
            if not (playing := [seat for seat in playing if seat[0].passes < 2]):
                break
        return sum((board.area_score() - self.komi) * colour > 0 for board, colour in seats)


def _play_highest(boards: list[Board], scores: Floats, allowed: NDArray[np.bool_]) -> None:
    moves = np.where(allowed, scores, -np.inf).argmax(1)
    for board, move in zip(boards, moves.tolist(), strict=True):
        board.play(move)
