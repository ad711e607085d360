"""Makes the syntax of a record plain ASCII, whatever its text is written in.

CA is often missing or wrong, and a collection may mix encodings, so it is never consulted.
"""

import codecs
import re

# UTF-32 comes first, since its little-endian mark starts like UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WIDE_PROPERTY = re.compile(rb"[A-Z](\0|\0\0\0)\[")
_SNIFFED_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20

# In Shift_JIS, GBK and Big5 the second byte of a character may be a bracket or a backslash.
_DOUBTFUL_BRACKET = re.compile(rb"([\x80-\xff])(\\*+)\]")
_AFTER_A_VALUE = re.compile(
    rb"""
      (?:[\s;()]|\\[rn])*+ (?: [A-Z]++\s*+\[ | [A-Z][A-Za-z0-9]*+\[ | \Z )  # a property
    | \s*+ \[[a-y]{2}[:\]]                                       # the next point of a list
    | [\s;]*+ \) [^\[\]]*? (?: \Z | \(\s*+;?\s*+[A-Za-z]++\[ )   # the end of the game
    """,
    re.VERBOSE,
)


def with_ascii_syntax(data: bytes) -> bytes:
    """The record, with every `]` that does not end a value escaped, and no other."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if encoding := _wide_encoding(data):
        return data.decode(encoding, "replace").encode()
    if data.isascii():
        return _from_iso_2022(data) if b"\x1b$" in data else data
    return data if _is_utf8(data) else _DOUBTFUL_BRACKET.sub(_settle_bracket, data)


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    found = _WIDE_PROPERTY.search(data, 0, _SNIFFED_BYTES)
    if found is None:
        return None
    width = len(found[1]) + 1
    return f"utf-{8 * width}-{'be' if found.start() % width else 'le'}"


def _from_iso_2022(data: bytes) -> bytes:
    for encoding in ("iso2022_jp_ext", "iso2022_kr"):
        try:
            return data.decode(encoding).encode()
        except UnicodeError:
            continue
    return data


def _is_utf8(data: bytes) -> bool:
    starts = range(0, len(data), _CHUNK_BYTES)
    try:
        for _ in codecs.iterdecode((data[at : at + _CHUNK_BYTES] for at in starts), "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def _settle_bracket(found: re.Match[bytes]) -> bytes:
    """Decides by what follows, since some programs escape characters and others bytes."""
    ends_value = _AFTER_A_VALUE.match(found.string, found.end())
    return found[1] + found[2] * 2 + (b"]" if ends_value else b"\\]")
