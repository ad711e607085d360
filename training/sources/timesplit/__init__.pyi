from ._dataset import TimeSplitDataset
from ._online import OnlineTraining
from ._reading import DataError
from ._slots import Slot, SlotBatch
from ._window import Window

__all__ = ["DataError", "OnlineTraining", "Slot", "SlotBatch", "TimeSplitDataset", "Window"]
