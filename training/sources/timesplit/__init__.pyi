from ._dataset import TimeSplitDataset
from ._online import OnlineTraining
from ._reading import DataError

__all__ = ["DataError", "OnlineTraining", "TimeSplitDataset"]
