"""Reads `lc.csv`, also after an editor or a spreadsheet has saved it again."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from training._errors import SetupError
from training._text import decoded

Values = list[float | None]
NumberedRows = list[tuple[int, list[str]]]

_DELIMITERS = ",;\t|"
_EMPTY = {"", "-", "na", "n/a", "#n/a", "null", "none"}
_DOUBTFUL = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_DIGIT_FIRST = re.compile(r"\W*\d")
_REPAIR = "Correct it, or resume the run, which writes the file again."


@dataclass
class Curves:
    epochs: list[int] = field(default_factory=list)
    columns: dict[str, Values] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What was left out, and why."""


def read_text(path: Path) -> str:
    """Read a file that a spreadsheet may have saved in Windows' own encoding."""
    data = path.read_bytes()
    try:
        return decoded(data)
    except UnicodeDecodeError:
        return decoded(data, "cp1252", "replace")


def read_curves(path: Path) -> Curves:
    """Return the rows in order of epoch, or raise a `SetupError` that names the line."""
    try:
        return _parse(read_text(path))
    except OSError as error:
        raise SetupError(f"cannot read {str(path)!r}: {error.strerror}.") from None
    except (ValueError, csv.Error) as error:
        raise SetupError(f"{str(path)!r}: {error}. {_REPAIR}") from None


def _parse(text: str) -> Curves:
    header, lines = _find_header(text)
    named = _named_columns(header)
    curves, width, at = Curves(), max(named.values()) + 1, named.pop("epoch")
    rows = [(number, cells) for number, cells in lines if any(cells) and cells != header]
    if rows and not text.endswith("\n") and len(rows[-1][1]) < width:
        curves.notes.append(f"Line {rows.pop()[0]} of lc.csv is cut short, and is left out.")
    rows = _without_remarks(rows, at, curves.notes)
    for name in [name for name, index in named.items() if _is_text_column(rows, index)]:
        curves.notes.append(f"Column {name!r} of lc.csv holds text, and is left out.")
        del named[name]
    marks = _decimal_marks(rows)
    by_epoch: dict[int, Values] = {}
    for number, cells in rows:
        try:
            if len(cells) < width or any(cells[len(header) :]):
                raise ValueError(f"there are {len(cells)} cells, but the header has {width}")
            epoch = _epoch(cells[at], marks)
            if epoch in by_epoch:
                raise ValueError(f"epoch {epoch} comes a second time")
            by_epoch[epoch] = [_number(cells[index], marks) for index in named.values()]
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    curves.epochs = sorted(by_epoch)
    for index, name in enumerate(named):
        curves.columns[name] = [by_epoch[epoch][index] for epoch in curves.epochs]
    return curves


def _find_header(text: str) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """Return the first row that has an `epoch` cell among others, and the numbered rows below."""
    for skipped, line in enumerate(itertools.islice(io.StringIO(text), 50)):
        for delimiter in _DELIMITERS:
            header = next(_rows(line, delimiter, 0))[1]
            if len(header) > 1 and "epoch" in map(str.lower, header):
                below = text.split("\n", skipped + 1)[skipped + 1 :]
                return header, _rows("".join(below), delimiter, skipped + 1)
    raise ValueError("there is no header with an 'epoch' column")


def _rows(text: str, delimiter: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield skipped + reader.line_num, [cell.strip() for cell in cells]


def _named_columns(header: list[str]) -> dict[str, int]:
    named: dict[str, int] = {}
    for index, title in enumerate(header):
        name = title.lower() if title.lower() in ("epoch", "lr") else title
        if name in named:
            raise ValueError(f"the header has {name!r} twice")
        if name:
            named[name] = index
    return named


def _without_remarks(rows: NumberedRows, at: int, notes: list[str]) -> NumberedRows:
    """Drop notes and totals, but not an epoch whose number is damaged."""
    kept = []
    for number, cells in rows:
        if at < len(cells) and _DIGIT_FIRST.match(cells[at]):
            kept.append((number, cells))
        else:
            notes.append(f"Line {number} of lc.csv has no epoch, and is left out.")
    return kept


def _is_text_column(rows: NumberedRows, index: int) -> bool:
    found = False
    for _, cells in rows:
        if index < len(cells) and cells[index].lower() not in _EMPTY:
            if _DIGIT_FIRST.match(cells[index]) or _is_number(cells[index]):
                return False
            found = True
    return found


def _decimal_marks(rows: NumberedRows) -> set[str]:
    """The marks that some cell uses for decimals beyond doubt. Points matter only beside commas."""

    def used(mark: str) -> bool:
        cells = (cell for _, cells in rows for cell in cells if mark in cell)
        return any(not _DOUBTFUL.fullmatch(c) and _is_number(c.replace(",", ".")) for c in cells)

    return set(filter(used, ",.")) if used(",") else {"."}


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _number(cell: str, marks: set[str]) -> float | None:
    plain = cell.replace("\N{MINUS SIGN}", "-")
    if "," in marks or "," in plain:
        if (doubtful := _DOUBTFUL.fullmatch(plain)) and marks != {doubtful[1]}:
            raise ValueError(f"the {doubtful[1]!r} in {cell!r} may mark decimals or thousands")
        plain = plain.replace(",", ".")
    try:
        return float(plain)
    except ValueError:
        if cell.lower() in _EMPTY:
            return None
        raise ValueError(f"{cell[:40]!r} is not a plain number such as 1234.5") from None


def _epoch(cell: str, marks: set[str]) -> int:
    value = _number(cell, marks)
    if value is None or not math.isfinite(value) or not value.is_integer():
        raise ValueError(f"epoch {cell[:40]!r} is not a whole number")
    return int(value)
