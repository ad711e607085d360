"""What a run tells those who watch it, and the observer that tells TensorBoard."""

import importlib.util
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from training._distribution import missing
from training._errors import SetupError
from training._events import EpochEvent, Row
from training._folder.description import ColumnGuide


class Observer:
    """Shows nothing. The run's own thread calls these methods, and no observer starts another."""

    def pass_began(self, epoch: int, name: str, done: int, total: Callable[[], int | None]) -> None:
        """One pass over a loader is about to start, or to go on after `done` batches."""

    def batch_done(self) -> None:
        """A step has ended, well or not. This is on the hot path."""

    def step_skipped(self, error: Exception) -> None:
        """The step in hand has failed, and the run goes on."""

    def epoch_ended(self, event: EpochEvent) -> None:
        """An epoch has been completed and saved."""

    def notice(self, text: str) -> None:
        """The run has something to say about how it starts or ends."""

    def close(self) -> None:
        """The run is over, however it ended."""


class Observers(Observer):
    """Tells several observers."""

    def __init__(self, observers: list[Observer]) -> None:
        self._observers = observers

    def pass_began(self, epoch: int, name: str, done: int, total: Callable[[], int | None]) -> None:
        for observer in self._observers:
            observer.pass_began(epoch, name, done, total)

    def batch_done(self) -> None:
        for observer in self._observers:
            observer.batch_done()

    def step_skipped(self, error: Exception) -> None:
        for observer in self._observers:
            observer.step_skipped(error)

    def epoch_ended(self, event: EpochEvent) -> None:
        for observer in self._observers:
            observer.epoch_ended(event)

    def notice(self, text: str) -> None:
        for observer in self._observers:
            observer.notice(text)


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise SetupError(missing("tensorboard", "tensorboard=True"))


class TensorBoardLog(Observer):
    """The rows of `lc.csv` in one event file, which each start writes afresh from the history.

    So a crash at any moment neither repeats a point nor loses one. torch's `SummaryWriter` would
    start a thread, and may drop what it has queued.
    """

    def __init__(self, folder: Path, guide: ColumnGuide, history: list[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        self._event_type = Event
        self._tags = {"lr": "lr"}
        self._tags |= {column: f"{metric}/{loader}" for column, loader, metric in guide.columns()}
        folder.mkdir(exist_ok=True)
        for earlier in folder.glob("events.out.tfevents.*.aionet"):
            earlier.unlink()
        # A TensorBoard that is already running moves on only to a name that sorts later.
        path = folder / f"events.out.tfevents.{time.time():.6f}.aionet"
        self._writer = RecordWriter(path.open("wb"))
        try:
            self._write(file_version="brain.Event:2")
            # This tells it to forget the points that it has read from the earlier file.
            self._write(step=0, session_log=SessionLog(status=SessionLog.START))
            self._add(history)
        except BaseException:
            self.close()
            raise

    def epoch_ended(self, event: EpochEvent) -> None:
        self._add([event.row])

    def close(self) -> None:
        self._writer.close()

    def _add(self, rows: list[Row]) -> None:
        for row in rows:
            values = [
                {"tag": tag, "simple_value": row[column]}
                for column, tag in self._tags.items()
                if row[column] is not None
            ]
            self._write(step=row["epoch"], summary={"value": values})
        self._writer.flush()

    def _write(self, **fields: Any) -> None:
        self._writer.write(self._event_type(wall_time=time.time(), **fields).SerializeToString())
