"""The network alone, against a player that moves at random but never fills its own eyes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from training._recipes.go._search import sensible_moves
from training.sources.selfplay._board import Board

Floats = NDArray[np.float32]
Evaluate = Callable[[Floats], tuple[Floats, Floats]]

_GAMES_AT_ONCE = 200  # even, so that the colours alternate throughout
_MOVES_PER_POINT = 10  # Simple ko allows endless games.


@dataclass(frozen=True)
class Judge:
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
        for _ in range(_MOVES_PER_POINT * self.size**2):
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
