"""Gathers what a run folder says. Only `lc.csv` is essential; other damage becomes a note."""

import json
import math
import tomllib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from training._folder.description import GUIDE_FILE, ColumnGuide
from training._folder.times import TIMES_FILE, EpochTimes
from training._report.curves import Values, read_curves, read_text

T = TypeVar("T")

_FAILURES_AT_EACH_END = 50


@dataclass(frozen=True)
class Panel:
    """One metric, with its values by loader."""

    metric: str
    unit: str
    series: dict[str, Values]


@dataclass(frozen=True)
class Best:
    loader: str
    metric: str
    unit: str
    epoch: int
    value: float


@dataclass(frozen=True)
class RunRecord:
    name: str
    epochs: list[int]
    panels: list[Panel]
    best: Best | None
    settings: dict[str, str]
    failures: list[dict[str, Any]]
    """The first and the last ones, if there are many."""
    failure_count: int
    notes: list[str]
    times: dict[int, EpochTimes]
    """By epoch, over all attempts at it."""


def read_run(folder: Path) -> RunRecord:
    curves = read_curves(folder / "lc.csv")
    notes = curves.notes

    def optional(name: str, parse: Callable[[str], T]) -> T | None:
        try:
            return parse(read_text(folder / name))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError) as error:
            notes.append(f"{name} cannot be read, and is left out: {error}.")
            return None

    guide = optional(GUIDE_FILE, ColumnGuide.parse) or ColumnGuide([], {})
    settings = optional("config.toml", lambda text: dict(_flatten(tomllib.loads(text))))
    failures, count = optional("errors.jsonl", lambda text: _failures(text, notes)) or ([], 0)
    times = optional(TIMES_FILE, lambda text: _times(text, notes)) or {}
    panels = _panels(curves.columns, guide)
    best = _best(curves.epochs, panels, guide)
    name = folder.resolve().name
    return RunRecord(
        name, curves.epochs, panels, best, settings or {}, failures, count, notes, times
    )


def _panels(columns: dict[str, Values], guide: ColumnGuide) -> list[Panel]:
    """Group the columns by metric. One that the guide does not know stands alone."""
    rest = dict(columns)
    spelling = {_letters(name): name for name in columns}
    panels: dict[str, Panel] = {}
    for column, loader, metric in guide.columns():
        name = column if column in columns else spelling.get(_letters(column), column)
        if name in rest:
            panel = panels.setdefault(metric, Panel(metric, guide.units.get(metric, ""), {}))
            panel.series[loader] = rest.pop(name)
    if all(value is None for value in rest.get("lr", ())):
        rest.pop("lr", None)
    alone = sorted(rest, key=lambda name: name == "lr")
    return [*panels.values(), *(Panel(name, "", {"": rest[name]}) for name in alone)]


def _letters(name: str) -> str:
    """What is left of a column's name when someone has retyped it as a title."""
    return "".join(name.casefold().replace("_", " ").split())


def _best(epochs: list[int], panels: list[Panel], guide: ColumnGuide) -> Best | None:
    for panel in panels:
        for loader, values in panel.series.items():
            if (loader, panel.metric) == guide.best:
                points = zip(epochs, values, strict=True)
                valid = [(x, y) for x, y in points if y is not None and not math.isnan(y)]
                if valid:
                    point = (max if guide.maximize else min)(valid, key=lambda point: point[1])
                    return Best(loader, panel.metric, panel.unit, *point)
    return None


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield prefix + key, value
        else:
            yield prefix + key, json.dumps(value, ensure_ascii=False, default=str)


def _failures(text: str, notes: list[str]) -> tuple[list[dict[str, Any]], int]:
    first: list[dict[str, Any]] = []
    last: deque[dict[str, Any]] = deque(maxlen=_FAILURES_AT_EACH_END)
    count, damaged = 0, []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict):
            count += 1
            (first if count <= _FAILURES_AT_EACH_END else last).append(record)
        elif line.strip():
            damaged.append(number)
    notes.extend(_damage("errors.jsonl", damaged))
    return [*first, *last], count


def _times(text: str, notes: list[str]) -> dict[int, EpochTimes]:
    times: dict[int, EpochTimes] = {}
    damaged = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            attempt = msgspec.json.decode(line, type=EpochTimes)
        except ValueError:
            if line.strip():
                damaged.append(number)
        else:
            times.setdefault(attempt.epoch, EpochTimes.zero(attempt.epoch)).add(attempt)
    notes.extend(_damage(TIMES_FILE, damaged))
    return times


def _damage(name: str, lines: list[int]) -> Iterator[str]:
    if lines:
        more = f" So are {len(lines) - 1:,} more." if lines[1:] else ""
        yield f"Line {lines[0]} of {name} is damaged, and is left out.{more}"
