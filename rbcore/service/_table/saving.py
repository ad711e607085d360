"""A table in a snapshot: its buffer's, with its counts. Cancelling waits for the disk."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import msgspec

from aionet._internal import on_thread
from rbcore import SnapshotError, _snapshot
from rbcore.service._journal.entries import with_arrays
from rbcore.service._table.changes import Ids, Take
from rbcore.service._table.contents import Account
from rbcore.service._table.gate import Gate
from rbcore.service._table.ids import Tag
from rbcore.service._table.table import Table


class Counters(msgspec.Struct, omit_defaults=True):
    """A snapshot's metadata. In it, leased rows have not been drawn."""

    rows_inserted: int | None = None
    rows_sampled: int | None = None
    rows_acked: int = 0
    written: dict[int, int] = {}  # by client, so that each can be told what a restart has lost
    rollouts: Any = None


class Dealings(msgspec.Struct, array_like=True, omit_defaults=True):
    """What a server with a journal saves beside a table, so that its clients can go on."""

    tag: Tag | None
    accounts: dict[int, Account]
    leases: list[tuple[int, int, Ids, bool]]  # as `Leases.add` takes them
    rollouts: Any = None

    @classmethod
    def of(cls, gate: Gate) -> "Dealings":
        accounts = {
            author: msgspec.structs.replace(account, batches=dict(account.batches))
            for author, account in gate.contents.accounts.items()
        }
        leases = [(e.holder, e.call, e.rows, e.drawn) for e in gate.contents.leases]
        return cls(gate.tag, accounts, leases, gate.contents.save_dealings())

    def restore(self, gate: Gate) -> None:
        contents = gate.contents
        gate.keep_ids(self.tag)
        for author, account in self.accounts.items():
            contents.departed.pop(author, None)
            contents.accounts[author] = account
            account.batches = with_arrays(account.batches)
        for holder, call, ids, drawn in self.leases:
            contents.apply(Take(ids, drawn), holder, call)
        contents.restore_dealings(self.rollouts)


async def until_freezable(*gates: Gate) -> None:
    while busy := [gate for gate in gates if gate.paused or gate.contents.core.is_frozen]:
        await busy[0].a_while()


def freeze_table(gate: Gate) -> _snapshot.Frozen:
    """Straight after `until_freezable`: return the table as it is now, to write and then close."""
    contents = gate.contents
    written = {author: each.written for author, each in contents.accounts.items() if author > 0}
    sampled = contents.sampled - sum(lease.count for lease in contents.leases)
    counters = Counters(
        contents.inserted,
        sampled,
        contents.acked,
        contents.departed | written,
        contents.save_state(),
    )
    return _snapshot.freeze(contents.buffer, msgspec.to_builtins(counters))


def fill_table(gate: Gate, read: Callable[..., _snapshot.Snapshot]) -> None:
    """On a thread, fill a paused and empty table from the snapshot that `read` gives."""
    contents = gate.contents
    metadata = read(into=contents.buffer).metadata
    try:
        counters = msgspec.convert(metadata, Counters, str_keys=True)
        contents.forget()
        contents.restore_state(counters.rollouts)
    except msgspec.ValidationError as error:
        contents.core.clear()
        raise SnapshotError(f"its counts are damaged: {error}. Put back a copy.") from None
    except SnapshotError:
        contents.core.clear()
        raise
    inserted = counters.rows_inserted
    contents.inserted = len(contents.buffer) if inserted is None else inserted
    contents.sampled, contents.acked = counters.rows_sampled or 0, counters.rows_acked
    contents.departed = counters.written


def start_afresh(gate: Gate) -> None:
    """After `fill_table`: end the streams of the clients, and let their ids go stale."""
    _snapshot.close_writers(gate.contents.buffer)
    gate.renumber()


async def save_table(table: Table, path: str | os.PathLike[str]) -> None:
    """Save a table in a file of its own, or raise `OSError` and leave `path` as it was."""

    def write() -> None:
        with _snapshot.drafting(path) as file:
            frozen.write(file)

    await until_freezable(table._gate)
    with contextlib.closing(freeze_table(table._gate)) as frozen:
        await on_thread(write)


async def restore_table(table: Table, path: str | os.PathLike[str]) -> None:
    """Fill an empty table from what `save_table` wrote. It raises what `rbcore.load` does.

    Its limiter may differ from the saved table's, so any debt that this would bring is forgiven.
    """

    def fill() -> None:
        fill_table(gate, functools.partial(_snapshot.restore, path))
        start_afresh(gate)

    gate = table._gate
    await gate.lend(fill)
    gate.contents.sampled = gate.limiter._forgiven(gate.counts())
