"""Every way in which a table can change, as plain values, and the one place that applies them.

A change has been checked by the time that it exists, and names all that it depends on. So the
same changes, applied in the same order to the same table, always give the same rows and ids.
"""

from dataclasses import dataclass
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from rbcore._buffer import ArrayBuffer
from rbcore._rows.schema import Rows

Ids = NDArray[np.int64]


@dataclass(slots=True)
class Add:
    """Rows `start` to `stop` of `rows`. Their streams and groups are the `owner`'s own."""

    rows: Rows
    owner: int
    start: int
    stop: int


@dataclass(slots=True)
class Update:
    ids: Ids
    columns: dict[str, Any]


@dataclass(slots=True)
class Delete:
    ids: Ids


@dataclass(slots=True)
class Clear:
    pass


@dataclass(slots=True)
class SetPriorities:
    ids: Ids
    priorities: NDArray[np.float64]


@dataclass(slots=True)
class UseUp:
    """Counts these rows as drawn, once for each entry, which may use them up under `max_uses`."""

    ids: Ids


@dataclass(slots=True)
class SetSchema:
    """Has no effect on a table that has one."""

    schema: dict[str, Any]


@dataclass(slots=True)
class EndStreams:
    """Ends a writer's open episodes, as truncated."""

    owner: int


@dataclass(slots=True)
class Requeue:
    """Moves a queue's waiting rows together, under new ids, to free the slots between them."""


@dataclass(slots=True)
class SkipIds:
    """Raises the id of every row, held or still to come, so that earlier ids go stale."""

    count: int


Change = (
    Add
    | Update
    | Delete
    | Clear
    | SetPriorities
    | UseUp
    | SetSchema
    | EndStreams
    | Requeue
    | SkipIds
)


class Contents:
    """A table's rows and counts. Only `apply` and the restoring of a snapshot change them."""

    def __init__(self, buffer: ArrayBuffer) -> None:
        self.buffer = buffer
        self.core = buffer._core
        self.inserted = 0
        self.sampled = 0

    def apply(self, change: Change) -> int:
        """Make a change. For an `Add`, return the first row's id."""
        core = self.core
        match change:
            case Add():
                first_id = core.insert(change.rows, change.owner, change.start, change.stop)
                self.inserted += change.stop - change.start
                return first_id
            case UseUp():
                core.use_up(change.ids)
                self.sampled += len(change.ids)
            case SetPriorities():
                core.set_priorities(change.ids, change.priorities)
            case Update():
                core.update(change.ids, change.columns)
            case Delete():
                core.delete(change.ids)
            case Clear():
                core.clear()
            case SetSchema():
                core.set_schema(change.schema)
            case EndStreams():
                core.end_streams(change.owner)
            case Requeue():
                core.requeue()
            case SkipIds():
                core.skip_ids(change.count)
            case _:
                assert_never(change)
        return 0
