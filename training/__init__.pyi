from ._actors.actors import Actors
from ._epochs.runner import EpochRunner
from ._errors import (
    CheckpointError,
    NonFiniteError,
    RankError,
    RunFailed,
    RunFolderError,
    SetupError,
)
from ._events import EpochEvent, RunResult, StepEvent
from ._metrics.base import Metric
from ._metrics.metrics import AUC, MAE, RMSE, Accuracy, ComponentRMSE, LogLoss, Mean, WeightedTotal
from ._metrics.recorder import ErrorRecorder
from ._recipes import load_policy
from ._trainer.trainer import Trainer
from .sources._replay import MixedLoader, ReplayLoader

__all__ = [
    "AUC",
    "MAE",
    "RMSE",
    "Accuracy",
    "Actors",
    "CheckpointError",
    "ComponentRMSE",
    "EpochEvent",
    "EpochRunner",
    "ErrorRecorder",
    "LogLoss",
    "Mean",
    "Metric",
    "MixedLoader",
    "NonFiniteError",
    "RankError",
    "ReplayLoader",
    "RunFailed",
    "RunFolderError",
    "RunResult",
    "SetupError",
    "StepEvent",
    "Trainer",
    "WeightedTotal",
    "load_policy",
]
