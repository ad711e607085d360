"""The two failures that the command line reports in one line, with no traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting, file or folder that the user gave cannot be used."""


class RunFailed(RuntimeError):
    """A run that started well cannot go on, for a reason that the message explains."""


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that `word` is probably a misspelling of."""
    matches = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.5)
    return matches[0] if matches else None
