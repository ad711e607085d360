from ._loader import SelfPlayLoader
from ._sgf import DataError, Game, format_game, read_games
from ._worker import Model, SelfPlayWorker

__all__ = [
    "DataError",
    "Game",
    "Model",
    "SelfPlayLoader",
    "SelfPlayWorker",
    "format_game",
    "read_games",
]
