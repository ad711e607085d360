"""What a recipe's file is built from. `aionet new` writes such a file.

Names load on first use, so that reading a recipe's settings loads nothing heavy.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    "training._recipes",
    submod_attrs={
        "actor": ["Actor"],
        "environment": ["Environment"],
        "run": ["Run"],
        "scoreboard": ["Scoreboard"],
        "settings": ["InputError", "Settings", "setting"],
    },
)
