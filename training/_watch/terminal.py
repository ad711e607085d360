"""Progress on a terminal: a bar during each pass, and a table after each epoch.

rich only renders here. Its `Live` would start a thread and hide the cursor, and its `Console`
ends the process when a pipe breaks.
"""

import io
import sys

from rich import box
from rich.console import Console, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from training._events import EpochEvent
from training._folder.layout import Layout
from training._text import figure, one_line, with_unit
from training._watch.display import Display, write

_ERASE_LINE = "\r\x1b[2K"


class TerminalDisplay(Display):
    seconds_between_updates = 0.25

    def __init__(self, layout: Layout, epochs: int) -> None:
        super().__init__(layout, epochs)
        self._console = Console(
            force_terminal=True, force_jupyter=False, markup=False, emoji=False, highlight=False
        )
        self._bar_is_up = False

    def pass_began(self, epoch: int, name: str, loader: object) -> None:
        super().pass_began(epoch, name, loader)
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
        write(_ERASE_LINE + self._render(line, width).partition("\n")[0])
        self._bar_is_up = True

    def _say(self, line: str) -> None:
        self._erase_bar()
        super()._say(line)

    def _erase_bar(self) -> None:
        if self._bar_is_up:
            write(_ERASE_LINE)
            self._bar_is_up = False

    def _table(self, event: EpochEvent) -> Table:
        """A row for each loader, or a column for each if the metrics do not fit side by side."""
        units = self._layout.units
        rows = [["", *(one_line(with_unit(metric, unit)) for metric, unit in units.items())]]
        for loader, figures in event.metrics.items():
            rows.append([one_line(loader), *map(figure, figures.values())])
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
