"""A table in a snapshot: its buffer's, with the limiter's counts. Cancelling waits for the disk."""

import functools
import os
from collections.abc import Callable
from typing import Any, BinaryIO

from rbcore import _snapshot
from rbcore.service._table.gate import Gate
from rbcore.service._table.table import Table


async def write_table(gate: Gate, file: BinaryIO) -> None:
    await _store(gate, _snapshot.write, file)


async def read_table(gate: Gate, file: BinaryIO) -> None:
    await _fill(gate, functools.partial(_snapshot.read, file))


async def save_table(table: Table, path: str | os.PathLike[str]) -> None:
    """Save a table in a file of its own, or raise `OSError` and leave `path` as it was."""
    await _store(table._gate, _snapshot.save, path)


async def restore_table(table: Table, path: str | os.PathLike[str]) -> None:
    """Fill an empty table from what `save_table` wrote. It raises what `rbcore.load` does.

    Its limiter may differ from the saved table's, so any debt that this would bring is forgiven.
    """
    gate = table._gate
    await _fill(gate, functools.partial(_snapshot.restore, path))
    gate.contents.sampled = gate.limiter._forgiven(gate.counts())


async def _store(gate: Gate, write: Callable[..., None], target: Any) -> None:
    def store() -> None:
        counts = {"rows_inserted": contents.inserted, "rows_sampled": contents.sampled}
        write(contents.buffer, target, metadata=counts)

    contents = gate.contents
    await gate.lend(store)


async def _fill(gate: Gate, read: Callable[..., _snapshot.Snapshot]) -> None:
    def fill() -> None:
        counts = read(into=contents.buffer).metadata
        _snapshot.close_writers(contents.buffer)
        contents.inserted = counts.get("rows_inserted", len(contents.buffer))
        contents.sampled = counts.get("rows_sampled", 0)
        gate.renumber()

    contents = gate.contents
    await gate.lend(fill)
