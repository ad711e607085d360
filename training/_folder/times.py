"""Where each epoch's time went. No two runs agree on that, so `lc.csv` and checkpoints lack it."""

from typing import Annotated, Literal

import msgspec

TIMES_FILE = "epoch_times.jsonl"

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class EpochTimes(msgspec.Struct):
    """One line of the file. An epoch that was cut short and resumed has one for each attempt."""

    format: Literal[1]
    epoch: int
    steps: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
    seconds: _Seconds
    """With the other loaders, scores, callbacks and checkpoints."""
    training_seconds: _Seconds
    """The part of `seconds` in the pass over the training loader."""
    waiting_seconds: _Seconds
    """The part of `training_seconds` between asking for a batch and having it."""

    @classmethod
    def zero(cls, epoch: int) -> "EpochTimes":
        return cls(1, epoch, 0, 0.0, 0.0, 0.0)

    def add(self, other: "EpochTimes") -> None:
        self.steps += other.steps
        self.seconds += other.seconds
        self.training_seconds += other.training_seconds
        self.waiting_seconds += other.waiting_seconds
