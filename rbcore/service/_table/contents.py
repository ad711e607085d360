"""The one place that changes a table, and that tells the journal."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec

from rbcore import SnapshotError
from rbcore._buffer import ArrayBuffer
from rbcore._rows.portable import from_portable, to_portable
from rbcore.service._journal.entries import encode, with_arrays
from rbcore.service._journal.journal import Journal
from rbcore.service._table.changes import (
    LOCAL,
    NO_CALL,
    Ack,
    Add,
    Change,
    Clear,
    CloseUp,
    Count,
    Delete,
    Ids,
    JumpIds,
    Leave,
    Release,
    SetPriorities,
    SetSchema,
    Settle,
    SkipIds,
    Take,
    Update,
    UseUp,
)
from rbcore.service._table.leases import Lease, Leases

_MOST_DEPARTED = 10_000


class Account(msgspec.Struct, array_like=True):
    """What a table knows of one client, so that it can go on after a restart."""

    owner: int = LOCAL  # of its streams, once it has written
    written: int = 0
    last_call: int = NO_CALL  # of those that must not be applied twice
    batches: dict[int, Any] = {}  # by call: drawn, and perhaps never delivered


class Contents:
    """A table's rows, counts and leases. Only `apply` and the restoring of a snapshot change them.

    Attributes:
        departed: how many rows each of the last clients to be lost had written.
    """

    def __init__(self, buffer: ArrayBuffer) -> None:
        self.buffer = buffer
        self.core = buffer._core
        self.journal: Journal | None = None
        self.forget()

    def forget(self) -> None:
        """Start afresh, but for the buffer."""
        self.inserted = self.sampled = self.acked = 0
        self.leases = Leases()
        self.accounts: dict[int, Account] = {}
        self.departed: dict[int, int] = {}

    def record_in(self, journal: Journal | None, name: str) -> None:
        """From now on, give this journal every change, under the table's name."""
        self.journal, self._name = journal, name
        self._recorded = self._outline()
        self._unsynced: deque[tuple[int, int]] = deque()  # each `Add`'s entry, and its first id

    def all_leases(self) -> Iterator[Lease]:
        return iter(self.leases)

    def save_state(self) -> Any:
        """Return what a snapshot must keep beyond the buffer and the counts."""
        return None

    def restore_state(self, saved: Any) -> None:
        if saved is not None:
            raise SnapshotError("it is of a RolloutQueue. Make the table one.")

    def save_dealings(self) -> Any:
        """As `save_state`, for what only a server with a journal keeps."""
        return None

    def restore_dealings(self, saved: Any) -> None:
        """A table of another kind has been refused by now."""

    def written_by(self, author: int) -> int:
        account = self.accounts.get(author)
        return self.departed.get(author, 0) if account is None else account.written

    def has_applied(self, author: int, call: int) -> bool:
        account = self.accounts.get(author)
        return account is not None and NO_CALL < call <= account.last_call

    def first_unsynced_id(self) -> int | None:
        """The oldest row that a crash would take back, if there is one."""
        if self.journal is None:
            return None
        while self._unsynced and self._unsynced[0][0] <= self.journal.synced:
            self._unsynced.popleft()
        return self._unsynced[0][1] if self._unsynced else None

    def apply(self, change: Change, author: int = LOCAL, call: int = NO_CALL) -> int:
        """Make a change for an author's call. For an `Add`, return the first row's id."""
        journal = self.journal
        if journal is None or journal.failure is not None:
            return self._apply(change, author, call)
        if self._outline() != self._recorded:
            journal.fail(f"the buffer of table {self._name!r} was changed directly, not through it")
        stored = change
        if isinstance(change, Add):
            chunk = self.core.checker.pack(change.rows, change.start, change.stop)
            stored = msgspec.structs.replace(
                change, rows=chunk, start=0, stop=change.stop - change.start
            )
        elif isinstance(change, Update):
            stored = Update(change.ids, to_portable(change.columns))
        entry = encode((self._name, stored, author, call))
        first_id = self._apply(change, author, call)
        journal.append(entry)
        self._recorded = self._outline()
        if isinstance(change, Add):
            self.first_unsynced_id()  # which drops those that are on disk
            self._unsynced.append((journal.appended, first_id))
        return first_id

    def apply_stored(self, change: Change, author: int, call: int) -> None:
        """Make a change that has been read from the journal."""
        match change:
            case Add():
                change.rows = self.core.checker.chunk(with_arrays(change.rows))
            case Update():
                change.columns = from_portable(with_arrays(change.columns))
            case UseUp():
                change.batch = with_arrays(change.batch)
            case Take() | CloseUp():
                self.core.check_queue()
        self.apply(change, author, call)

    def _apply(self, change: Change, author: int, call: int) -> int:
        core, leases = self.core, self.leases
        match change:
            case Add():
                first_id = core.insert(change.rows, change.owner, change.start, change.stop)
                self.inserted += change.stop - change.start
                if author:
                    account = self._account(author)
                    account.owner = change.owner
                    account.written += change.stop - change.start
                return first_id
            case Count():
                self.sampled += change.rows
                return 0
            case SetPriorities():
                core.set_priorities(change.ids, change.priorities)
            case UseUp():
                core.use_up(change.ids)
                self.sampled += len(change.ids)
                if change.batch is not None:
                    self._account(author).batches[call] = change.batch
                return 0
            case Take():
                core.take(change.ids)
                leases.add(author, call, change.ids, change.drawn)
                self.sampled += len(change.ids)
                self._account(author)
                return 0
            case Settle():
                self._settle(author, change.call, change.delivered)
            case Ack() | Delete():
                held = len(self.buffer)
                core.delete(change.ids)
                if leases:
                    leases.end(change.ids)
                self.acked += held - len(self.buffer) if isinstance(change, Ack) else 0
            case Release(ids=None):
                self._give_back(leases.end(leases.rows_of(author, drawn=False)))
            case Release():
                assert change.ids is not None
                core.count_stale(change.ids)
                self._give_back(leases.end(change.ids, author))
            case Update():
                core.update(change.ids, change.columns)
            case Clear():
                core.clear()
                self.leases = Leases()
            case Leave():
                self._leave(author, change.for_good)
            case SetSchema():
                core.set_schema(change.schema)
            case CloseUp():
                core.close_up(change.length)
            case SkipIds():
                core.skip_ids(change.count)
            case JumpIds():
                core.jump_ids(change.count)
            case _:
                raise ValueError(f"only a RolloutQueue knows a {type(change).__name__}")
        if call != NO_CALL:
            self._account(author).last_call = call
        return 0

    def _account(self, author: int) -> Account:
        if author not in self.accounts:
            self.accounts[author] = Account(written=self.departed.pop(author, 0))
        return self.accounts[author]

    def _settle(self, author: int, call: int, delivered: bool) -> None:
        if account := self.accounts.get(author):
            account.batches.pop(call, None)
        if (lease := self.leases.get(author, call)) is None:
            return
        if not delivered:
            self._give_back(self.leases.end(lease.rows))
        elif lease.drawn:
            self.core.use_up(self.leases.end(lease.rows))

    def _give_back(self, rows: Ids) -> None:
        if len(rows):
            self.core.release(rows)
            self.sampled -= len(rows)

    def _leave(self, author: int, for_good: bool) -> None:
        for drawn in (False, True):
            self._give_back(self.leases.end(self.leases.rows_of(author, drawn=drawn)))
        account = self.accounts.pop(author, Account(written=self.departed.pop(author, 0)))
        if account.owner != LOCAL:
            self.core.end_streams(account.owner)
        if account.written and author > 0 and not for_good:
            self.departed[author] = account.written
            if len(self.departed) > _MOST_DEPARTED:
                del self.departed[next(iter(self.departed))]

    def _outline(self) -> tuple[int, int]:
        return self.core.next_id, len(self.buffer)
