"""Text as people save it, and text and figures as they are shown them."""

import codecs
import io


def decoded(data: bytes, encoding: str = "utf-8-sig", errors: str = "strict") -> str:
    """Decode a file, whatever byte-order mark and line endings its editor chose."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(io.BytesIO(data), "utf-16" if is_utf16 else encoding, errors).read()


def printable(text: str) -> str:
    """Escape whatever a terminal would obey, or a reader would not see."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    """Join the lines of `text`, and make it printable."""
    return printable(" ".join(line.strip() for line in text.splitlines()))


def figure(value: float | None) -> str:
    """Round a metric for reading. Counts stay whole, and an empty cell is a dash."""
    if value is None:
        return "-"
    return f"{value:.0f}" if 1e5 <= abs(value) < 1e12 else f"{value:.5g}"


def with_unit(metric: str, unit: str | None) -> str:
    return f"{metric} ({unit})" if unit else metric
