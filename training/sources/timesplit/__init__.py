"""Logs that land in one folder every few minutes, read one window of time after another.

Names load on first use, so that a converter process pays for neither fsspec nor torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from training.sources.timesplit._dataset import TimeSplitDataset
    from training.sources.timesplit._online import OnlineTraining
    from training.sources.timesplit._reading import DataError

__all__ = ["DataError", "OnlineTraining", "TimeSplitDataset"]

_HOMES = {
    "_dataset": ("TimeSplitDataset",),
    "_online": ("OnlineTraining",),
    "_reading": ("DataError",),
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
