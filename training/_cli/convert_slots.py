"""`aionet convert-slots`"""

import argparse
import codecs
import difflib
import os
import re
import sys
from collections import Counter
from collections.abc import Collection
from functools import partial

from training._errors import InputError
from training.sources.timesplit._encodings import encoding_fault
from training.sources.timesplit._notation import expand_ranges

_MAX_LINE_BYTES = 1 << 20
_MAX_NAMES_KEPT = 100_000
_MAX_NAMES_SHOWN = 10

SUMMARY = "turn raw click logs into the MultiSlot lines that aionet reads"
DESCRIPTION = """\
Turn raw click logs on standard input into MultiSlot lines on standard output.
A raw line is a list of slot:value tokens. A MultiSlot line has, for each slot
in order, the number of its values and then the values. TimeSplitDataset and the
clicks recipe read those, and pipe each file through the command that their
data_converter setting names, such as this one.

with --slots click,1-2,dense:
  in:   click:1 dense:0.5 dense:0.25 1:715353 2:42
  out:  1 1 1 715353 1 42 2 0.5 0.25
"""
EXAMPLES = """\
examples:
  aionet convert-slots --slots click,1-26,dense_feature < raw.txt > slots.txt
  aionet convert-slots --form value:slot --slots 1-301 < raw.txt
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--slots",
        required=True,
        type=_slot_names,
        metavar="NAMES",
        help="the slots to print, in order, such as click,1-26,dense_feature. "
        "Others are skipped, and an absent one gets the single value 0. "
        "One that no line has gives a warning, or an error if it looks like a misspelling",
    )
    parser.add_argument(
        "--form",
        choices=("slot:value", "value:slot"),
        default="slot:value",
        help="which side of a token's colon names the slot (default: slot:value)",
    )


def _slot_names(text: str) -> list[bytes]:
    names: list[str] = []
    for part in map(str.strip, text.split(",")):
        if not re.fullmatch(r"[^\s:]+", part):
            raise argparse.ArgumentTypeError(f"{part!r} is not a slot's name")
        try:
            names += expand_ranges([part])
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error).removesuffix(".")) from None
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise argparse.ArgumentTypeError(f"slot {name!r} is named {times} times")
    return [os.fsencode(name) for name in names]


def execute(arguments: argparse.Namespace) -> int:
    longest = _MAX_LINE_BYTES + len(codecs.BOM_UTF8 + b"\r\n")
    lines = iter(partial(sys.stdin.buffer.readline, longest), b"")
    absent = _AbsentSlots(arguments.slots)
    # Its own buffer: PYTHONUNBUFFERED would cost a system call a line.
    with open(sys.stdout.fileno(), "wb", 1 << 16, closefd=False) as output:
        for number, line in enumerate(lines, 1):
            if number == 1:
                if fault := encoding_fault(line):
                    raise InputError(f"standard input: {fault}.")
                line = line.removeprefix(codecs.BOM_UTF8)
            try:
                output.write(_convert(line, arguments.slots, arguments.form, absent))
            except InputError as error:
                raise InputError(f"line {number}: {error}") from None
    absent.report()
    return 0


class _AbsentSlots:
    """Finds the slots that no line has, which would pass for columns of zeros."""

    def __init__(self, names: list[bytes]) -> None:
        self._names = names
        self._absent = set(names)
        self._present: set[bytes] = set()

    def note(self, found: Collection[bytes]) -> None:
        if self._absent:
            self._absent.difference_update(found)
            if len(self._present) < _MAX_NAMES_KEPT:
                self._present.update(found)

    def report(self) -> None:
        """Refuse a misspelling, but only warn of others: a small file may lack a rare slot."""
        if not self._absent or not self._present:
            return
        absent = [os.fsdecode(name) for name in self._names if name in self._absent]
        skipped = {
            _letters(name): name for name in map(os.fsdecode, self._present - {*self._names})
        }
        for name in absent:
            # Names that differ only in their numbers are a family, and no misspellings.
            if _letters(name) not in skipped and (guess := _look_alike(name, skipped)):
                raise InputError(
                    f"no line has the slot {name!r}, but {guess!r} was skipped. "
                    "Correct --slots, or name both there if both exist."
                )
        shown = ", ".join(map(repr, absent[:_MAX_NAMES_SHOWN]))
        more = len(absent) - _MAX_NAMES_SHOWN
        print(
            f"aionet: warning: no line has the slot {shown}"
            f"{f' or {more:,} others' if more > 0 else ''}, so every row got 0 there. "
            "Check --slots.",
            file=sys.stderr,
        )


def _letters(name: str) -> str:
    return re.sub("[0-9]", "", name)


def _look_alike(name: str, skipped: dict[str, str]) -> str | None:
    known = {letters.lower(): whole for letters, whole in skipped.items()}
    matches = difflib.get_close_matches(_letters(name).lower(), known, n=1, cutoff=0.8)
    return known[matches[0]] if matches else None


def _convert(line: bytes, names: list[bytes], form: str, absent: _AbsentSlots) -> bytes:
    """Values pass through as text, for the parser to check."""
    line = line.removesuffix(b"\n").rstrip(b"\r")
    if b"\r" in line:  # It would pass for a space, and join two rows into one.
        raise InputError("a carriage return lies inside the line. End each row with a line feed.")
    if len(line) > _MAX_LINE_BYTES:
        raise InputError(
            f"the line is longer than the limit of {_MAX_LINE_BYTES:,} bytes. "
            "Check its line endings."
        )
    found = _values_by_slot(line, form)
    if not found:
        return b"\n"  # kept, so that the parser's line numbers are the file's
    if found.keys().isdisjoint(names):
        raise InputError(
            f"read as {form}, the line has none of the slots asked for. Check --form and --slots."
        )
    absent.note(found)
    slots = (found.get(name, (b"0",)) for name in names)
    return b" ".join([b"%d %b" % (len(values), b" ".join(values)) for values in slots]) + b"\n"


def _values_by_slot(line: bytes, form: str) -> dict[bytes, list[bytes]]:
    found: dict[bytes, list[bytes]] = {}
    value_first = form == "value:slot"
    for token in line.split():
        name, _, value = token.partition(b":")
        if not name or not value or b":" in value:
            shown = token[:40].decode(errors="replace")
            raise InputError(f"{shown!r} is not {form}. The line is cut, or in another form.")
        if value_first:
            name, value = value, name
        found.setdefault(name, []).append(value)
    return found
