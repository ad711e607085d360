"""Go records as training batches, from files or from workers that are playing now.

Names load on first use, and none of them loads torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from training.sources.selfplay._loader import SelfPlayLoader
    from training.sources.selfplay._sgf import Game, format_game, read_games
    from training.sources.selfplay._worker import SelfPlayWorker

__all__ = ["Game", "SelfPlayLoader", "SelfPlayWorker", "format_game", "read_games"]

_HOMES = {
    "_loader": ("SelfPlayLoader",),
    "_sgf": ("Game", "format_game", "read_games"),
    "_worker": ("SelfPlayWorker",),
}

if not TYPE_CHECKING:  # A type checker would take every misspelt name for an export.

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
