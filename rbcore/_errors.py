"""The errors that buffers raise."""

from collections.abc import Mapping
from typing import Any

SNAPSHOT_ADVICE = "Use another copy, or an earlier snapshot."


class SchemaError(ValueError):
    """A row has the wrong fields, a wrong shape, or a value that its column cannot hold."""


class NotEnoughData(ValueError):
    """The buffer has too few rows for the batch that was asked for."""


class SnapshotError(ValueError):
    """A snapshot is cut short, damaged, from a newer release, or does not fit its buffer."""


def invalid(fault: str) -> SnapshotError:
    """Give only the cause: the reader of a snapshot puts the file's name before it."""
    return SnapshotError(f"it is invalid: {fault}. {SNAPSHOT_ADVICE}")


def require(condition: object, fault: str) -> None:
    if not condition:
        raise invalid(fault)


def require_integer(header: Mapping[str, Any], key: str, least: int, most: int) -> int:
    value: int = header[key]
    require(
        type(value) is int and least <= value <= most,
        f"its {key!r} is {value!r}, where {least:,} to {most:,} would be possible",
    )
    return value
