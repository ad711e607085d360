"""Brings a server's tables back from its folder. It runs on a thread, and changes no file."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rbcore import SnapshotError, _snapshot
from rbcore.service._journal.entries import MALFORMED, decode
from rbcore.service._journal.segments import (
    SegmentHeader,
    SegmentReader,
    holds_changes,
    newest_noted,
    segment_path,
    segments_in,
)
from rbcore.service._server.members import Join, Members, Part
from rbcore.service._server.snapshot_file import (
    JournalPlace,
    ServerHeader,
    read_end,
    read_header,
    refusal,
)
from rbcore.service._table.changes import Change
from rbcore.service._table.gate import Gate
from rbcore.service._table.saving import fill_table, start_afresh
from rbcore.service._weights.store import Version

# A table's name, or None for the server itself; what happened; its author; and that one's call.
Record = list[tuple[str | None, Change | Join | Part | Version, int, int]]


@dataclass
class Recovery:
    """The gates must be paused. What it has found so far stays readable if `run` raises.

    Attributes:
        filled: the tables that it has filled, by name.
        place: where the journal that goes on begins, or None if a new one has to.
        lengths: how much of each segment was applied.
        saved_at: when the snapshot was written, if there is one.
    """

    path: Path
    gates: Mapping[str, Gate]
    members: Members
    journalled: bool
    filled: dict[str, Gate] = field(default_factory=dict)
    versions: dict[str, int] = field(default_factory=dict)
    place: JournalPlace | None = None
    lengths: dict[int, int] = field(default_factory=dict)
    saved_at: float | None = None

    def run(self) -> None:
        segments = segments_in(self.path.parent)
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            self._check_segments(segments, None)
            return
        with file:
            header = read_header(file, self.path)
            segments = self._check_segments(segments, header.journal)
            self._check_tables(header)
            for name in header.tables:
                try:
                    fill_table(
                        self.gates[name], functools.partial(_snapshot.read, file, adapt=True)
                    )
                except ValueError as error:
                    raise SnapshotError(f"table {name!r}: {error}") from None
                self.filled[name] = self.gates[name]
            clientele = read_end(file, self.path, header)
            self.versions, self.saved_at = header.weights, os.fstat(file.fileno()).st_mtime
        if clientele is None or not self.journalled:
            for gate in self.filled.values():
                start_afresh(gate)
            return
        self.place = header.journal
        for member in clientele.members:
            self.members.apply(member)
        for name, dealings in clientele.tables.items():
            dealings.restore(self.gates[name])
        self._replay(segments)

    def _check_segments(
        self, segments: dict[int, Path], place: JournalPlace | None
    ) -> dict[int, Path]:
        """Return those that follow the snapshot. The rest are in it, or hold nothing."""
        folder, first = self.path.parent, 0 if place is None else place.segment
        following = {number: path for number, path in segments.items() if number >= first}
        changed = next((str(path) for path in following.values() if holds_changes(path)), None)
        if changed and not self.journalled:
            raise SnapshotError(
                f"the journal {changed!r} holds changes that the snapshot lacks. Start with "
                "journal=True to keep them; a clean exit then leaves no journal."
            )
        if changed and place is None:
            raise SnapshotError(
                f"cannot load the journal {changed!r}: the snapshot that it follows is missing. "
                "Put that back, or move the files journal-* away too, and lose their changes."
            )
        if place is None or not self.journalled:
            return {}
        count = max(len(following), not place.closed)
        for number in range(first, max(first + count, newest_noted(folder, place.lineage) + 1)):
            if number not in following:
                raise SnapshotError(
                    f"the journal {str(segment_path(folder, number))!r} is missing. Put "
                    "it back. Without it, move the journal's other files away, and start once "
                    "without a journal; that loses the changes since the snapshot. If you have "
                    "put an older copy of the folder back, delete its .lock file."
                )
        return following

    def _check_tables(self, header: ServerHeader) -> None:
        for name in header.tables:
            if name not in self.gates:
                cause = f"it holds the table {name!r}, which this server lacks. Add that table"
                raise refusal(self.path, cause)
            if size := self.gates[name].size:
                raise refusal(
                    self.path,
                    f"table {name!r} already holds {size} rows. Add rows only once the server has "
                    "started",
                )

    def _replay(self, segments: dict[int, Path]) -> None:
        headers = {number: self._header(number, path) for number, path in segments.items()}
        for number, path in segments.items():
            length = headers[number + 1].previous_length if number + 1 in headers else None
            with path.open("rb") as file:
                reader = SegmentReader(file, str(path))
                for record in reader.records(length):
                    try:
                        self.apply(record)
                    except MemoryError as error:
                        raise MemoryError(f"cannot load {str(path)!r}: {error}") from None
                    except MALFORMED as error:
                        cause = f"the record that ends at byte {reader.length:,} is malformed"
                        raise reader.damage(f"{cause} ({error!s:.200})") from None
            self.lengths[number] = reader.length

    def _header(self, number: int, path: Path) -> SegmentHeader:
        assert self.place is not None
        with path.open("rb") as file:
            reader = SegmentReader(file, str(path))
        if (reader.header.lineage, reader.header.number) != (self.place.lineage, number):
            raise reader.damage("it belongs to another snapshot, or has been renamed")
        return reader.header

    def apply(self, record: bytes) -> None:
        """Make the changes in one record, or raise one of `MALFORMED`."""
        for table, fact, author, call in decode(record, Record):
            if isinstance(fact, Version):
                self.versions[fact.name] = fact.number
            elif isinstance(fact, Join | Part):
                self.members.apply(fact)
            else:
                self.filled[table or ""].contents.apply_stored(fact, author, call)
