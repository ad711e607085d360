"""`aionet convert-slots`"""

import argparse
import os
import re
import sys
from collections import Counter
from functools import partial

from training._recipes.errors import InputError
from training.sources.timesplit._ranges import expand_ranges

_MAX_LINE_BYTES = 1 << 20
_MAX_SLOTS = 100_000
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "turn raw click logs on standard input into MultiSlot lines, as a data_converter"
    parser = commands.add_parser("convert-slots", help=summary, description=summary)
    parser.add_argument(
        "--slots",
        required=True,
        type=_slot_names,
        metavar="NAMES",
        help="the slots to print, in order, such as click,1-26,dense_feature. "
        "Others are skipped, and an absent one gets the single value 0",
    )
    parser.add_argument(
        "--form",
        choices=("slot:value", "value:slot"),
        default="slot:value",
        help="which side of a token's colon names the slot (default: slot:value)",
    )
    parser.set_defaults(execute=_execute)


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


def _execute(arguments: argparse.Namespace) -> int:
    longest = _MAX_LINE_BYTES + len(_BYTE_ORDER_MARK + b"\r\n")
    lines = iter(partial(sys.stdin.buffer.readline, longest), b"")
    # Its own buffer: PYTHONUNBUFFERED would cost a system call a line.
    with open(sys.stdout.fileno(), "wb", 1 << 16, closefd=False) as output:
        for number, line in enumerate(lines, 1):
            line = line.removeprefix(_BYTE_ORDER_MARK) if number == 1 else line
            try:
                output.write(_convert(line, arguments.slots, arguments.form))
            except InputError as error:
                raise InputError(f"line {number}: {error}") from None
    return 0


def _convert(line: bytes, names: list[bytes], form: str) -> bytes:
    """Values pass through as text, for the parser to check."""
    if len(line.removesuffix(b"\n").removesuffix(b"\r")) > _MAX_LINE_BYTES:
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
