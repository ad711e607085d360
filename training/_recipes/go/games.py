"""Games of self-play, which advance together."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from training._recipes.go._search import search
from training._recipes.go.judge import Evaluate
from training._recipes.go.settings import GoSettings
from training.sources.selfplay._board import Board
from training.sources.selfplay._sgf import format_game

_MOVES_PER_POINT = 3  # Simple ko allows endless games.
_NOISE_WEIGHT = 10  # Dirichlet's concentration, summed over the points


@dataclass
class Record:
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
        self._move_limit = _MOVES_PER_POINT * settings.size**2
        self._records = [Record(Board(settings.size)) for _ in range(settings.parallel_games)]

    def advance(self, evaluate: Evaluate) -> list[Record]:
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
                self._records[place] = Record(Board(board.size))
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
