"""Other libraries' tables, as the dicts that a buffer reads."""

from collections.abc import Sequence
from typing import Any

from rbcore._rows.fields import Field


def as_dict(data: Any, fields: Sequence[Field] | None) -> Any:
    """Return `data` as a dict if it is of a kind that is known here, and otherwise as it is.

    `fields` are the buffer's, or None if it has no schema yet.
    """
    return data
