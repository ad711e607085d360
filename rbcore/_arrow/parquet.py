"""The public calls that write a buffer's rows to Parquet, and read them back."""

import os
from pathlib import Path

from rbcore._buffer import ArrayBuffer
from rbcore._errors import SchemaError, SnapshotError
from rbcore._snapshot import drafting


def to_parquet(
    buffer: ArrayBuffer | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    table: str | None = None,
) -> int:
    """Write the rows that `scan` gives to a Parquet file, a part at a time. Return their count.

    Args:
        buffer: a `ReplayBuffer`, a `TransitionBuffer`, or the path of a snapshot. The steps of a
            `TransitionBuffer` get one more column, `stream`.
        path: the file to write, in a folder that exists.
        table: which table to write, if the snapshot is a server's.

    Raises:
        ImportError: the `arrow` extra is not installed.
        OSError: it cannot be written. An earlier file at `path` is still whole.
        SnapshotError: the snapshot cannot be loaded, or has no such table.
    """
    from rbcore._arrow.files import write_rows

    if isinstance(buffer, str | os.PathLike):
        from rbcore._arrow.snapshots import load_buffer

        if os.path.exists(path) and os.path.samefile(buffer, path):
            raise ValueError(f"{os.fspath(path)!r} is the snapshot itself. Name another file.")
        with drafting(path) as file:  # first, since loading may take long
            return write_rows(load_buffer(buffer, table, Path(path).resolve().parent), file)
    _check_buffer("buffer", buffer)
    if table is not None:
        raise TypeError("table= is for the path of a server's snapshot. Leave it out for a buffer.")
    with drafting(path) as file:
        return write_rows(buffer, file)


def from_parquet(path: str | os.PathLike[str], *, into: ArrayBuffer) -> int:
    """Add a Parquet file's rows to a buffer, in order and a part at a time. Return their count.

    The whole file is checked first, so a bad one adds nothing.

    Args:
        path: the file to read.
        into: a `ReplayBuffer` or a `TransitionBuffer`. If it has no schema, the file sets one. A
            `TransitionBuffer` takes each step's stream from the column `stream`, if there is one.

    Raises:
        ImportError: the `arrow` extra is not installed.
        OSError: the file cannot be read.
        SchemaError: a column has a null, or does not fit the buffer.
        SnapshotError: the file is not Parquet, or is damaged.
    """
    from rbcore._arrow.files import add_rows

    _check_buffer("into", into)
    name = os.fsdecode(path)
    with open(name, "rb") as file:
        try:
            return add_rows(file, into)
        except (SchemaError, SnapshotError) as error:
            raise type(error)(f"cannot read {name!r}: {error}") from None


def _check_buffer(name: str, buffer: object) -> None:
    if not isinstance(buffer, ArrayBuffer):
        raise TypeError(
            f"{name} must be a ReplayBuffer or a TransitionBuffer, not {type(buffer).__name__}."
        )
