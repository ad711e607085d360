"""Seeing a run: the terminal, TensorBoard, and the report at its end."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from aionet._internal import get_logger
from training._errors import Abandoned, SetupError
from training._folder.description import ColumnGuide
from training._report import write_report
from training._state.progress import RunProgress
from training._watch.display import LineDisplay, open_display
from training._watch.observers import Observer, Observers, TensorBoardLog, require_tensorboard

__all__ = ["Observer", "Watch"]

# A cancelled run reports on no more text than this, which is some thousands of epochs.
_QUICK_REPORT_BYTES = 250_000

log = get_logger(__name__)


@dataclass(frozen=True)
class Watch:
    """The ways in which the user has asked to see a run."""

    guide: ColumnGuide
    train_loader: str
    epochs: int
    run_dir: Path | None
    resume: bool
    progress: bool
    tensorboard: bool

    def __post_init__(self) -> None:
        if self.tensorboard:
            if self.run_dir is None:
                raise SetupError("tensorboard=True needs a run_dir to write to.")
            require_tensorboard()

    @contextlib.contextmanager
    def open(
        self, progress: RunProgress, changes: Sequence[str], *, is_within_epoch: bool
    ) -> Iterator[Observer]:
        """Observe a run that has locked its folder, and goes on from `progress`."""
        observers: list[Observer] = []
        with contextlib.ExitStack() as stack:
            if self.run_dir is not None:
                folder = self.run_dir.absolute()
                self.guide.write(folder)
                stack.enter_context(_reporting(folder))
                if self.tensorboard:
                    board = TensorBoardLog(folder / "tensorboard", self.guide, progress.history)
                    observers.append(stack.enter_context(contextlib.closing(board)))
            if self.progress:
                display = open_display(self.guide, self.epochs)
                observers.append(stack.enter_context(contextlib.closing(display)))
                stack.enter_context(self._announcing(display, progress, changes, is_within_epoch))
            yield observers[0] if len(observers) == 1 else Observers(observers)

    @contextlib.contextmanager
    def _announcing(
        self,
        display: LineDisplay,
        progress: RunProgress,
        changes: Sequence[str],
        is_within_epoch: bool,
    ) -> Iterator[None]:
        """Say where the run starts, and where a cancelled one can go on."""
        folder, history = repr(str(self.run_dir)), progress.history
        before = progress.epoch if history else 0
        if before >= self.epochs and history:
            display.notice(f"{folder} has completed epoch {before}. To go on, raise epochs.")
        else:
            if is_within_epoch:
                place = f"in epoch {progress.epoch + 1}, after step {progress.steps:,}"
                display.notice(f"resuming {folder} {place}")
            elif history:
                display.notice(f"resuming {folder} after epoch {before}")
            elif self.resume:
                display.notice(
                    f"{folder} holds no training yet, so the run starts at the beginning"
                )
            display.notice(self._plan())
        for change in changes:
            display.notice(change)
        try:
            yield
        except Abandoned:
            if self.run_dir is not None and (saved := display.last_epoch or before):
                display.notice(
                    f"cancelled. Epoch {saved} is saved in {folder}: go on with resume=True."
                )
            raise

    def _plan(self) -> str:
        plan = f"training on {self.train_loader}"
        if self.guide.best is None:
            return plan
        end = "highest" if self.guide.maximize else "lowest"
        return f"{plan}; best is the {end} {' '.join(self.guide.best)}"


@contextlib.contextmanager
def _reporting(folder: Path) -> Iterator[None]:
    """Write the report however the run ends. A cancelled run does not wait for a long one."""
    try:
        yield
    except Abandoned:
        with contextlib.suppress(OSError):
            sizes = ((folder / name).stat().st_size for name in ("lc.csv", "errors.jsonl"))
            if sum(sizes) <= _QUICK_REPORT_BYTES:
                _try_report(folder)
        raise
    except Exception:
        _try_report(folder)
        raise
    _try_report(folder)


def _try_report(folder: Path) -> None:
    try:
        write_report(folder)
    except (OSError, SetupError) as error:  # It must not hide the run's own result or failure.
        log.warning("report.html was not written", error=error)
