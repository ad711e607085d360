"""A caller's input in an error message, at a length that can be read."""

from collections.abc import Sequence

LONGEST = 200
MOST_NAMES = 20


def excerpt(value: object, longest: int = LONGEST) -> str:
    """Return `value` as text, without its middle if it is long."""
    text = str(value)
    return text if len(text) <= longest else f"{text[: longest // 2]}...{text[-longest // 4 :]}"


def listing(names: Sequence[str]) -> str:
    """Return the first names as a list, and count the rest."""
    shown = [excerpt(name, 60) for name in names[:MOST_NAMES]]
    rest = len(names) - len(shown)
    return f"{shown} and {rest:,} more" if rest else str(shown)
