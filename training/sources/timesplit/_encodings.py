"""Telling from its first bytes that a log is not the text that it should be."""

import re

# A byte-order mark, or two ASCII characters with their zero bytes.
_WIDE = re.compile(rb"\xff\xfe|(?:\0\0)?\xfe\xff|\0{0,3}[^\0]\0{1,3}[^\0](?:\0|\Z)")
_GZIP = b"\x1f\x8b"


def encoding_fault(start: bytes) -> str | None:
    """Return the cause and the fix, if a log that starts so cannot be UTF-8 text."""
    if _WIDE.match(start):
        return "it is not UTF-8 text, but looks like UTF-16 or UTF-32. Save it as UTF-8"
    if start.startswith(_GZIP):
        return "it is not UTF-8 text, but looks like gzip. Unpack it, or end its name in .gz"
    return None
