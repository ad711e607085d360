"""Progress on standard error: plain lines, or bars and tables on a terminal."""

import contextlib
import io
import os
import sys
from collections.abc import Callable
from time import monotonic

from rich import box
from rich.console import Console, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from training._events import EpochEvent
from training._folder.description import ColumnGuide
from training._text import figure, one_line, with_unit
from training._watch.observers import Observer

_ERASE_LINE = "\r\x1b[2K"


def open_display(guide: ColumnGuide, epochs: int) -> "LineDisplay":
    return (TerminalDisplay if _on_terminal() else LineDisplay)(guide, epochs)


class LineDisplay(Observer):
    """A line for each epoch and each skipped step, and a sign of life during a long pass."""

    seconds_between_updates = 30.0

    def __init__(self, guide: ColumnGuide, epochs: int) -> None:
        self._guide = guide
        self._of_epochs = f"/{epochs}" if epochs < sys.maxsize else ""
        self._place = ""
        self._done = self._skipped = 0  # A resume skips some.
        self._total: int | None = None
        self._began = self._due = 0.0
        self.last_epoch: int | None = None

    def notice(self, text: str) -> None:
        self._say(one_line(text))

    def pass_began(self, epoch: int, name: str, done: int, total: Callable[[], int | None]) -> None:
        self._place = f"epoch {epoch}{self._of_epochs}  {one_line(name)}"
        self._done, self._skipped, self._total = done, done, total()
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
        _write(line + "\n")

    def _count(self) -> str:
        seconds = monotonic() - self._began
        if not self._total or self._done > self._total:
            return f"{self._done:,} steps  {_duration(seconds)}"
        text = f"{self._done:,}/{self._total:,}  {_duration(seconds)}"
        if timed := self._done - self._skipped:
            text += f", {_duration(seconds * (self._total - self._done) / timed)} left"
        return text

    def _heading(self, event: EpochEvent) -> str:
        rate = "" if event.row["lr"] is None else f"  lr {figure(event.row['lr'])}"
        return f"epoch {event.epoch}{self._of_epochs}  {_duration(event.seconds)}{rate}"

    def _new_best(self, event: EpochEvent) -> str:
        if not event.is_best or self._guide.best is None:
            return ""
        loader, metric = self._guide.best
        return one_line(f"new best: {loader} {self._cell(metric, event.metrics[loader][metric])}")

    def _cell(self, metric: str, value: float | None) -> str:
        unit = "" if value is None else self._guide.units.get(metric, "")
        return f"{metric} {figure(value)} {unit}".rstrip()


def _write(text: str) -> None:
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


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


class TerminalDisplay(LineDisplay):
    """A bar during each pass, and a table after each epoch.

    rich only renders here. Its `Live` would start a thread and hide the cursor, and its `Console`
    ends the process when a pipe breaks.
    """

    seconds_between_updates = 0.25

    def __init__(self, guide: ColumnGuide, epochs: int) -> None:
        super().__init__(guide, epochs)
        self._console = Console(
            force_terminal=True, force_jupyter=False, markup=False, emoji=False, highlight=False
        )
        self._bar_is_up = False

    def pass_began(self, epoch: int, name: str, done: int, total: Callable[[], int | None]) -> None:
        super().pass_began(epoch, name, done, total)
        self._update()

    def close(self) -> None:
        self._erase_bar()

    def _summary(self, event: EpochEvent) -> str:
        heading = Text(self._heading(event), style="bold")
        if best := self._new_best(event):
            heading.append(f"  {best}", style="green")
        return self._render(heading) + self._render(self._table(event))

    def _update(self) -> None:
        place, count = Text(self._place, style="bold"), Text(self._count())
        line = Table.grid(padding=(0, 2))
        for _ in range(3):
            line.add_column(no_wrap=True)
        # One line that never wraps can be redrawn without erasing what others have printed.
        width = max(self._console.width - 1, 1)
        room = min(24, width - place.cell_len - count.cell_len - 4)
        bar = ProgressBar(self._total or None, self._done, width=room) if room > 3 else None
        line.add_row(place, bar, count)
        _write(_ERASE_LINE + self._render(line, width).partition("\n")[0])
        self._bar_is_up = True

    def _say(self, line: str) -> None:
        self._erase_bar()
        super()._say(line)

    def _erase_bar(self) -> None:
        if self._bar_is_up:
            _write(_ERASE_LINE)
            self._bar_is_up = False

    def _table(self, event: EpochEvent) -> Table:
        """A row for each loader, or a column for each if the metrics do not fit side by side."""
        units, groups = self._guide.units, event.metrics
        names = list(dict.fromkeys(name for figures in groups.values() for name in figures))
        rows = [["", *(one_line(with_unit(name, units.get(name))) for name in names)]]
        for loader, figures in groups.items():
            cells = (figure(figures[name]) if name in figures else "" for name in names)
            rows.append([one_line(loader), *cells])
        columns = [list(column) for column in zip(*rows, strict=True)]
        if sum(max(map(len, column)) + 3 for column in columns) > self._console.width:
            rows = columns
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for index, title in enumerate(rows[0]):
            table.add_column(Text(title), justify="right" if index else "left", overflow="fold")
        for row in rows[1:]:
            table.add_row(*map(Text, row))
        return table

    def _render(self, content: RenderableType, width: int | None = None) -> str:
        self._console.file = text = _Screen()
        self._console.print(content, width=width)
        return text.getvalue()


class _Screen(io.StringIO):
    """Collects what rich renders, in characters that standard error can encode."""

    encoding = property(lambda _: getattr(sys.stderr, "encoding", None))
