"""Progress and log lines on standard error: a live bar on a terminal, plain lines elsewhere."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from training._text import one_line

_SECONDS_BETWEEN_LINES = 1.0


class Display(logging.Handler):
    """Shows a run's progress, what its recipe has to say, and everybody's warnings."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bar = Progress(
            TimeElapsedColumn(),
            BarColumn(bar_width=16),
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
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        logging.getLogger().removeHandler(self)
        if self._console.is_interactive:
            self._bar.stop()

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        self._print(level + one_line(record.getMessage()))
        if record.exc_info:
            self._print(logging.Formatter().formatException(record.exc_info))

    def update(self, done: int, total: int, figures: Mapping[str, float]) -> None:
        parts = (f"{name} {value:.4g}" for name, value in figures.items())
        text = "  ".join([f"steps {done:,}/{total:,}", *parts])
        if self._console.is_interactive:
            self._bar.update(self._task, completed=done, total=total, description=text)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self._print(text)

    def _print(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)
