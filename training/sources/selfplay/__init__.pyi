from ._loader import SelfPlayLoader
from ._sgf import Game, format_game, read_games
from ._worker import SelfPlayWorker

__all__ = ["Game", "SelfPlayLoader", "SelfPlayWorker", "format_game", "read_games"]
