"""Seeing a run: the terminal, TensorBoard, and the report at its end."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from aionet._log import get_logger
from training._errors import SetupError
from training._events import Row
from training._folder.layout import Layout
from training._report import write_report
from training._watch.board import Board, require_tensorboard
from training._watch.display import open_display
from training._watch.observer import Observer, Observers

__all__ = ["Layout", "Observer", "Watch"]

log = get_logger(__name__)


class Watch:
    """The ways in which the user has asked to see a run."""

    def __init__(
        self,
        layout: Layout,
        *,
        epochs: int,
        run_dir: Path | None,
        progress: bool,
        tensorboard: bool,
    ) -> None:
        for name, value in {"progress": progress, "tensorboard": tensorboard}.items():
            if not isinstance(value, bool):
                raise SetupError(f"{name} must be True or False, not {value!r}.")
        if tensorboard:
            if run_dir is None:
                raise SetupError("tensorboard=True needs a run_dir to write to.")
            require_tensorboard()
        self._layout = layout
        self._epochs = epochs
        self._run_dir = run_dir
        self._progress = progress
        self._tensorboard = tensorboard

    @contextlib.contextmanager
    def open(self, history: list[Row]) -> Iterator[Observer]:
        """Observe a run that has locked its folder, and goes on from `history`."""
        observers: list[Observer] = []
        with contextlib.ExitStack() as stack:

            def add(observer: Observer) -> None:
                observers.append(observer)
                stack.callback(observer.close)

            if self._run_dir is not None:
                folder = self._run_dir.absolute()
                self._layout.write(folder)
                stack.enter_context(_reporting(folder))
                if self._tensorboard:
                    add(Board(folder / "tensorboard", self._layout, history))
            if self._progress:
                add(open_display(self._layout, self._epochs))
            yield observers[0] if len(observers) == 1 else Observers(observers)


@contextlib.contextmanager
def _reporting(folder: Path) -> Iterator[None]:
    """Write the report when the run ends or fails. A cancelled run does not wait for one."""
    try:
        yield
    except Exception:
        _try_report(folder)
        raise
    _try_report(folder)


def _try_report(folder: Path) -> None:
    try:
        write_report(folder)
    except (OSError, SetupError) as error:  # It must not hide the run's own result or failure.
        log.warning("report.html was not written", error=error)
