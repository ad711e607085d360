"""Go records in SGF, with the search statistics of self-play."""

from training._errors import DataError
from training.sources.selfplay._sgf.game import Game, format_game
from training.sources.selfplay._sgf.reader import read_games, scan_games

__all__ = ["DataError", "Game", "format_game", "read_games", "scan_games"]
