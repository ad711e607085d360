"""What a run tells those who watch it."""

from training._events import EpochEvent


class Observer:
    """Shows nothing. The run's own thread calls these methods, and no observer starts another."""

    def pass_began(self, epoch: int, name: str, loader: object) -> None:
        """One pass over a loader is about to start."""

    def batch_done(self) -> None:
        """A step has ended, well or not. This is on the hot path."""

    def step_skipped(self, error: Exception) -> None:
        """The step in hand has failed, and the run goes on."""

    def epoch_ended(self, event: EpochEvent) -> None:
        """An epoch has been completed and saved."""

    def close(self) -> None:
        """The run is over, however it ended."""


class Observers(Observer):
    """Tells several observers."""

    def __init__(self, observers: list[Observer]) -> None:
        self._observers = observers

    def pass_began(self, epoch: int, name: str, loader: object) -> None:
        for observer in self._observers:
            observer.pass_began(epoch, name, loader)

    def batch_done(self) -> None:
        for observer in self._observers:
            observer.batch_done()

    def step_skipped(self, error: Exception) -> None:
        for observer in self._observers:
            observer.step_skipped(error)

    def epoch_ended(self, event: EpochEvent) -> None:
        for observer in self._observers:
            observer.epoch_ended(event)
