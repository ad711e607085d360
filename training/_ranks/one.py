"""What the epoch loop asks of its ranks, with the answers for a rank that is alone."""

import dataclasses
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from torch import Tensor, nn

from training._errors import CheckpointError, NonFiniteError, RankError, RunFolderError, SetupError

T = TypeVar("T")


_SHARED_ERRORS = {
    kind.__name__: kind for kind in (SetupError, RunFolderError, CheckpointError, NonFiniteError)
}


@dataclasses.dataclass(frozen=True)
class Failure:
    """An exception as text, which can go to another rank and into `errors.jsonl`."""

    rank: int
    epoch: int
    loader: str | None
    step: int | None
    error: str
    message: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException, **place: Any) -> Self:
        lines = "".join(traceback.format_exception(error))
        return cls(**place, error=type(error).__name__, message=str(error), traceback=lines)

    def as_error(self) -> Exception:
        """Return what the other ranks raise."""
        if kind := _SHARED_ERRORS.get(self.error):
            return kind(f"rank {self.rank}: {self.message}")
        error = RankError(f"rank {self.rank} failed: {self.error}: {self.message}")
        error.add_note(self.traceback)
        return error


class StepVote(NamedTuple):
    """How one round of steps went on all ranks."""

    active: Sequence[int]
    """The ranks that had a batch. With none, the pass is over."""
    weights: Mapping[int, float]
    """By rank, those of the batches that did not fail."""
    failures: Sequence[Failure]
    cut: bool
    """Whether a rank took no batch because it is stopping."""
    absent: bool
    """Whether one took none because it is suspending."""
    needy: bool
    """Whether one has no batch to stand in with."""


class AlarmListener(Protocol):
    """What a rank does, on any thread, when another one stops, suspends or fails."""

    def stop(self) -> None: ...

    def suspend(self) -> None: ...

    def abandon(self) -> None: ...


class Ranks:
    """Every rank makes the same calls in the same order, or else calls `fail` and no other.

    Any call may raise because another rank has failed.
    """

    rank = 0
    size = 1

    def vote(
        self,
        *,
        weight: float | None = None,
        failure: Failure | None = None,
        cut: bool = False,
        absent: bool = False,
        needy: bool = False,
    ) -> StepVote:
        """Compare steps. `weight` is that of this rank's batch, if it had one."""
        weights = {} if weight is None or failure else {0: weight}
        failures = (failure,) if failure else ()
        return StepVote(() if weight is None else (0,), weights, failures, cut, absent, needy)

    def any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank."""
        return flag

    def collect(self, value: T) -> list[T]:
        """On rank 0, return the values of the other ranks, in order. Elsewhere, return none."""
        return []

    def share(self, value: T, source: int = 0) -> T:
        """Return the value of the rank `source`."""
        return value

    def start_alike(self, model: nn.Module, settings: dict[str, Any]) -> None:
        """Refuse ranks that are set up differently, and give each the model of rank 0."""

    def align_buffers(self, model: nn.Module) -> None:
        """Give every rank the buffers of rank 0, which are those that a checkpoint holds."""

    def sum_gradients(self, parameters: list[Tensor], share: float) -> None:
        """Straight after a vote: add up each rank's gradients times its `share`, in new tensors."""

    def copy_buffers(self, buffers: Iterable[Tensor], source: int) -> None:
        """Straight after a vote: give every rank the buffers of the rank `source`."""

    def announce(self, *, stop: bool, suspend: bool, cancel: bool) -> None:
        """From any thread: have the other ranks do the same, even while they wait for a batch."""

    def fail(
        self, failure: Failure | None, *, others_may_be_stuck: bool
    ) -> tuple[Sequence[Failure], BaseException | None]:
        """End the run on all ranks, because of `failure` or, without one, of being abandoned.

        Return the failures of all ranks, and what to raise if the cause lies on another.
        """
        return ([] if failure is None else [failure]), None
