"""Turn batches into models: an async epoch runner for plain PyTorch.

Names load on first use, so that an actor process can import this package without torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from training._errors import CheckpointError, NonFiniteError, RunFolderError, SetupError
    from training._events import EpochEvent, RunResult, StepEvent
    from training._metrics import (
        AUC,
        MAE,
        RMSE,
        ComponentRMSE,
        LogLoss,
        Mean,
        Metric,
        WeightedTotal,
    )
    from training._ranks import RankError
    from training._recipes.policy import load_policy
    from training._recorder import ErrorRecorder
    from training._runner import EpochRunner
    from training._trainer import Trainer
    from training.sources.replay import ReplayLoader

__all__ = [
    "AUC",
    "MAE",
    "RMSE",
    "CheckpointError",
    "ComponentRMSE",
    "EpochEvent",
    "EpochRunner",
    "ErrorRecorder",
    "LogLoss",
    "Mean",
    "Metric",
    "NonFiniteError",
    "RankError",
    "ReplayLoader",
    "RunFolderError",
    "RunResult",
    "SetupError",
    "StepEvent",
    "Trainer",
    "WeightedTotal",
    "load_policy",
]

_HOMES = {
    "_errors": ("CheckpointError", "NonFiniteError", "RunFolderError", "SetupError"),
    "_events": ("EpochEvent", "RunResult", "StepEvent"),
    "_metrics": (
        "AUC",
        "MAE",
        "RMSE",
        "ComponentRMSE",
        "LogLoss",
        "Mean",
        "Metric",
        "WeightedTotal",
    ),
    "_ranks": ("RankError",),
    "_recipes.policy": ("load_policy",),
    "_recorder": ("ErrorRecorder",),
    "_runner": ("EpochRunner",),
    "_trainer": ("Trainer",),
    "sources.replay": ("ReplayLoader",),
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
