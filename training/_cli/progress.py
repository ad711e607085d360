"""Progress and log lines on standard error: a live bar on a terminal, plain lines elsewhere."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from training._cli.output import in_command_terms

_SECONDS_BETWEEN_LINES = 1.0
_BAR_COLUMNS = 16
# The clock, the bar, and room for the terminal to echo "^C" twice. If that wrapped the line, the
# next redraw would land below the bar and leave it on screen.
_RESERVED_COLUMNS = len("00:00:00 ") + _BAR_COLUMNS + len(" ^C^C")


class CommandDisplay(logging.Handler):
    """Shows a run's progress, what its recipe has to say, and everybody's warnings."""

    def __init__(self, *, bar: bool = True) -> None:
        super().__init__()
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._live = bar and self._console.is_interactive
        self._bar = Progress(
            TimeElapsedColumn(),
            BarColumn(bar_width=_BAR_COLUMNS),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._last_line = -math.inf

    def __enter__(self) -> Self:
        logging.getLogger().addHandler(self)
        logging.getLogger("training._recipes").setLevel(logging.INFO)
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        logging.getLogger().removeHandler(self)
        if self._live:
            self._bar.stop()

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        self._print(level + in_command_terms(record.getMessage()))
        if record.exc_info:
            self._print(logging.Formatter().formatException(record.exc_info))

    def update(self, done: int, total: int, figures: Mapping[str, float]) -> None:
        parts = (f"{name} {value:.4g}" for name, value in figures.items())
        text = "  ".join([f"steps {done:,}/{total:,}", *parts])
        if self._live:
            text = text[: max(self._console.width - _RESERVED_COLUMNS, 0)]
            self._bar.update(self._task, completed=done, total=total, description=text)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self._print(text)

    def _print(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)
