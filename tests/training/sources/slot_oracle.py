"""A plain reader of MultiSlot text, and the real parser driven to give the same form."""

import re
import struct
from itertools import cycle, pairwise

import numpy as np

from training.sources.timesplit._parser import SlotFormatError
from training.sources.timesplit._slots import MAX_LINE_BYTES, SlotParser

FLOAT = re.compile(rb"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def _id(token):
    digits = token.lstrip(b"0") or b"0"
    if not token.isdigit() or len(digits) > 20 or int(digits) >= 2**64:
        raise ValueError(token)
    return int(digits)


def _float_bits(token):
    if not FLOAT.fullmatch(token) or abs(float(token)) == float("inf"):
        raise ValueError(token)
    return int.from_bytes(struct.pack("<f", float(token)), "little")


def expected(text, slots, limit=MAX_LINE_BYTES):
    """Return a list of rows, with floats as their bits, or the first error's (line, slot)."""
    rows = []
    for number, line in enumerate(text.removeprefix(b"\xef\xbb\xbf").split(b"\n"), 1):
        if len(line.removesuffix(b"\r")) > limit:
            return number, None
        tokens = re.findall(rb"[^ \t\r]+", line)
        if not tokens:
            continue
        row = []
        for name, dtype in slots.items():
            try:
                count = _id(tokens.pop(0))
                if count == 0:
                    return number, name
                read = _float_bits if dtype == "float" else _id
                row.append([read(tokens.pop(0)) for _ in range(count)])
            except (IndexError, ValueError, OverflowError):
                return number, name
        if tokens:
            return number, None
        rows.append(row)
    return rows


def rows_of(batch):
    columns = []
    for slot in batch.values():
        assert slot.offsets.dtype == np.int64
        assert len(slot.offsets) == batch.rows + 1
        assert (slot.offsets[0], slot.offsets[-1]) == (0, len(slot.values))
        values = slot.values.view(np.uint32) if slot.values.dtype == np.float32 else slot.values
        columns.append([values[a:b].tolist() for a, b in pairwise(slot.offsets.tolist())])
    return [list(row) for row in zip(*columns, strict=True)]


def parsed(text, slots, limit=MAX_LINE_BYTES, pieces=(1 << 30,)):
    """Feed `text` in pieces of these sizes, taking the rows after each piece of odd size."""
    parser, rows, start, sizes = SlotParser(slots, max_line_bytes=limit), [], 0, cycle(pieces)
    try:
        while start < len(text):
            size = next(sizes)
            parser.feed(text[start : start + size])
            start += size
            if size % 2 and parser.rows:
                rows += rows_of(parser.take())
        parser.finish()
    except SlotFormatError as error:
        return error.line, error.slot
    return rows + rows_of(parser.take())
