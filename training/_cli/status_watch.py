"""How `aionet status --watch` shows one status after another."""

import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from training._cli.output import in_command_terms, print_result
from training._text import printable

Status = Mapping[str, Any]
Layout = Callable[[Status], Iterable[str]]

_REMEMBERED_LOOKS = 30


class Aligned(str):
    """A line of a table, which a narrow screen cuts and does not wrap."""


class View:
    """One JSON object a line. An absence is told once, on standard error."""

    def __init__(self) -> None:
        self._away_since: str | None = None

    def show(self, status: Status) -> None:
        self._away_since = None
        self._show(status)

    def show_absence(self, cause: str) -> None:
        is_news, self._away_since = self._away_since is None, self._away_since or _now()
        text = f"No status since {self._away_since}; still trying. {in_command_terms(cause)}"
        self._show_absence(text, is_news=is_news)

    def close(self) -> None:
        """Leave the terminal ready for the next command."""

    def _show(self, status: Status) -> None:
        print_result(status)

    def _show_absence(self, text: str, *, is_news: bool) -> None:
        if is_news:
            print(f"aionet: {text}", file=sys.stderr, flush=True)


class TextView(View):
    """Each status below the last, for a file or a pipe."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout = layout
        self._waits: deque[dict[str, str | None]] = deque(maxlen=_REMEMBERED_LOOKS)

    def _show(self, status: Status) -> None:
        self._waits.append({name: table["waiting"] for name, table in status["tables"].items()})
        self._draw([_now(), *self._tendencies(), *self._layout(status)])

    def _tendencies(self) -> Iterator[str]:
        """Under a limiter the sides take turns to wait, so one look alone may mislead."""
        for name in self._waits[-1]:
            seen = Counter(look[name] for look in self._waits if name in look)
            if len(seen) > 1:
                parts = (f"{who or 'nobody waits'} in {count}" for who, count in seen.most_common())
                yield f"Of the last {seen.total()} looks at {name!r}, {', '.join(parts)}."

    def _draw(self, lines: list[str]) -> None:
        print("\n".join(map(printable, lines)), end="\n\n", flush=True)


class ScreenView(TextView):
    """Each status in place of the last."""

    def __init__(self, layout: Layout) -> None:
        from rich.live import Live

        super().__init__(layout)
        self._live = Live(auto_refresh=False)
        self._live.start()
        self._live.console.show_cursor()  # so that even a kill leaves the terminal as it was

    def close(self) -> None:
        self._live.stop()

    def _show_absence(self, text: str, *, is_news: bool) -> None:
        self._draw([_now(), text])

    def _draw(self, lines: list[str]) -> None:
        from rich.console import Group
        from rich.text import Text

        texts = (
            Text(printable(line), no_wrap=True, overflow="ellipsis")
            if isinstance(line, Aligned)
            else Text(printable(line))
            for line in lines
        )
        self._live.update(Group(*texts), refresh=True)


def open_view(layout: Layout, *, as_json: bool) -> View:
    from rich import get_console

    if as_json:
        return View()
    can_redraw = sys.stdout.isatty() and get_console().is_interactive
    return ScreenView(layout) if can_redraw else TextView(layout)


def _now() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S")
