"""Progress on standard error, as plain lines. A terminal gets `TerminalDisplay`."""

import contextlib
import os
import sys
from collections.abc import Sized
from time import monotonic

from training._events import EpochEvent
from training._folder.layout import Layout
from training._text import figure, one_line
from training._watch.observer import Observer


def open_display(layout: Layout, epochs: int) -> "Display":
    if _on_terminal():
        from training._watch.terminal import TerminalDisplay

        return TerminalDisplay(layout, epochs)
    return Display(layout, epochs)


class Display(Observer):
    """A line for each epoch and each skipped step, and a sign of life during a long pass."""

    seconds_between_updates = 30.0

    def __init__(self, layout: Layout, epochs: int) -> None:
        self._layout = layout
        self._of_epochs = f"/{epochs}" if epochs < sys.maxsize else ""
        self._place = ""
        self._done = 0
        self._total: int | None = None
        self._began = self._due = 0.0
        self.last_epoch: int | None = None

    def notice(self, text: str) -> None:
        self._say(one_line(text))

    def pass_began(self, epoch: int, name: str, loader: object) -> None:
        self._place = f"epoch {epoch}{self._of_epochs}  {one_line(name)}"
        self._done, self._total = 0, _length(loader)
        self._began = monotonic()
        self._due = self._began + self.seconds_between_updates

    def batch_done(self) -> None:
        self._done += 1
        if monotonic() >= self._due:
            self._update()
            self._due = monotonic() + self.seconds_between_updates

    def step_skipped(self, error: Exception) -> None:
        cause = one_line(f"{type(error).__name__}: {error}")
        self._say(f"{self._place}  skipped step {self._done + 1}: {cause}")

    def epoch_ended(self, event: EpochEvent) -> None:
        self.last_epoch = event.epoch
        self._say(self._summary(event))

    def _summary(self, event: EpochEvent) -> str:
        parts = [self._heading(event)]
        for loader, figures in event.metrics.items():
            cells = (self._cell(metric, value) for metric, value in figures.items())
            parts.append(f"{loader}: {', '.join(cells)}")
        if best := self._new_best(event):
            parts.append(best)
        return one_line(" | ".join(parts))

    def _update(self) -> None:
        self._say(f"{self._place}  {self._count()}")

    def _say(self, line: str) -> None:
        write(line + "\n")

    def _count(self) -> str:
        seconds = monotonic() - self._began
        if not self._total or self._done > self._total:
            return f"{self._done:,} steps  {_duration(seconds)}"
        text = f"{self._done:,}/{self._total:,}  {_duration(seconds)}"
        if self._done:
            text += f", {_duration(seconds * (self._total / self._done - 1))} left"
        return text

    def _heading(self, event: EpochEvent) -> str:
        rate = "" if event.row["lr"] is None else f"  lr {figure(event.row['lr'])}"
        return f"epoch {event.epoch}{self._of_epochs}  {_duration(event.seconds)}{rate}"

    def _new_best(self, event: EpochEvent) -> str:
        if not event.is_best or self._layout.best is None:
            return ""
        loader, metric = self._layout.best
        return one_line(f"new best: {loader} {self._cell(metric, event.metrics[loader][metric])}")

    def _cell(self, metric: str, value: float | None) -> str:
        unit = "" if value is None else self._layout.units[metric]
        return f"{metric} {figure(value)} {unit}".rstrip()


def write(text: str) -> None:
    """Write to standard error. A run goes on when that is closed, or has lost its reader."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(text)
            sys.stderr.flush()


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    except (AttributeError, ValueError):
        return False


def _length(loader: object) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except (TypeError, NotImplementedError):  # as a DataLoader over an IterableDataset does
        return None


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
