"""Go records in SGF, with the search statistics of self-play."""

from training._errors import DataError
from training.sources.selfplay._sgf.game import Game
from training.sources.selfplay._sgf.reader import read_games, scan_games
from training.sources.selfplay._sgf.writer import format_game

__all__ = ["DataError", "Game", "format_game", "read_games", "scan_games"]
