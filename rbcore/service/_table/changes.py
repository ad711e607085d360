"""Every way in which a table can change, as plain values. `Contents.apply` makes them.

A change has been checked by the time that it exists, and names all that it depends on. So the
same changes, applied in the same order to the same table, always give the same rows and ids.
The journal stores each by its class's name and its fields' order, so those can never change.
"""

from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    Ids = NDArray[np.int64]
    Floats = NDArray[np.float64]
else:
    Ids = Floats = np.ndarray  # msgspec needs the class itself

# An author is a client's identity, which is negative if the server made it up, or else this.
LOCAL = 0
NO_CALL = -1


class Fact(msgspec.Struct, array_like=True, tag=True, gc=False):
    """Anything that the journal records."""


class Add(Fact):
    """Rows `start` to `stop` of `rows`. Their streams and groups are the `owner`'s own."""

    rows: Any  # a `Rows`, or in the journal a chunk
    owner: int
    start: int
    stop: int


class Update(Fact):
    ids: Ids
    columns: dict[str, Any]


class Delete(Fact):
    ids: Ids


class Clear(Fact):
    pass


class SetPriorities(Fact):
    ids: Ids
    priorities: Floats


class Count(Fact):
    """Counts rows as drawn from a table without `max_uses`, or takes back ones that nobody read."""

    rows: int


class UseUp(Fact):
    """Counts a use of each of these rows, which removes those that reach `max_uses`.

    A `batch` is kept until its call is settled, in case a crash loses the answer.
    """

    ids: Ids
    batch: Any = None


class Take(Fact):
    """Leases a queue's rows to the author. If they are `drawn`, their delivery uses them up."""

    ids: Ids
    drawn: bool


class Settle(Fact):
    """Says whether the rows that the author's call took or drew have reached its caller."""

    call: int
    delivered: bool


class Ack(Fact):
    ids: Ids


class Release(Fact):
    """Gives back those of these rows that the author has taken, or with None all."""

    ids: Ids | None


class Leave(Fact):
    """Gives back the author's rows, and ends its open episodes as truncated.

    Unless it has gone `for_good`, the table remembers how many rows it wrote.
    """

    for_good: bool


class SetSchema(Fact):
    """Has no effect on a table that has one."""

    schema: dict[str, Any]


class CloseUp(Fact):
    """Moves together the rows in a queue's oldest `length` slots, to free the others."""

    length: int


class SkipIds(Fact):
    """Raises the id of every row, held or still to come, so that earlier ids go stale."""

    count: int


class JumpIds(Fact):
    """Raises the ids of the rows that are still to come."""

    count: int


# Only a `RolloutQueue` has the rest.


class AddAhead(Add):
    """One row that passes its author's earlier ones. `position` counts all that author's rows."""

    position: int


class PassOver(Fact):
    """Counts the author's next row as written: it has gone in ahead, or is rejected."""


class TakeLate(Fact):
    """Leases to the author the giving of one late field to these rows."""

    field: str
    ids: Ids


class ReleaseLate(Fact):
    field: str
    ids: Ids


class Drop(Fact):
    """Removes whole groups that have `expired`, or else are stale."""

    ids: Ids
    expired: bool


Change = (
    Add
    | Update
    | Delete
    | Clear
    | SetPriorities
    | Count
    | UseUp
    | Take
    | Settle
    | Ack
    | Release
    | Leave
    | SetSchema
    | CloseUp
    | SkipIds
    | JumpIds
    | AddAhead
    | PassOver
    | TakeLate
    | ReleaseLate
    | Drop
)
