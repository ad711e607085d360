"""The journal's reader. What it accepts must leave tables that can be drawn from and saved.

The first byte says what the rest is: a segment, records with `BETWEEN` between them, or edits to
real records. Records go straight to `Recovery.apply`, or with good checksums to `Recovery.run`.
"""

import atexit
import contextlib
import functools
import io
import tempfile
import typing
import zlib
from pathlib import Path
from random import Random

import msgspec

from rbcore import NotEnoughData, ReplayBuffer, SnapshotError, _snapshot
from rbcore.service._journal import segments
from rbcore.service._journal.entries import MALFORMED
from rbcore.service._journal.segments import SegmentReader, segment_path
from rbcore.service._server.members import Members
from rbcore.service._server.recovery import Recovery
from rbcore.service._server.snapshot_file import Clientele, ServerHeader, write_snapshot
from rbcore.service._table.changes import Change, Clear, Leave, SkipIds
from rbcore.service._table.saving import Dealings, freeze_table
from tests.fuzz.journalled import FIRST_ID, leave_files, new_tables
from tests.fuzz.trees import mutate_tree

SEGMENT, RECORDS, FOLDER, EDITED_RECORDS, EDITED_FOLDER = KINDS = range(5)
MOST_EDITS = 8
EPISODE = ReplayBuffer(1, schema={"episode": ("int8", ())}).schema["episode"]
BETWEEN = b"\xc1\xc1\xc1"  # MessagePack never uses this byte
LARGEST_ROW = 1 << 20  # beyond which a batch alone could pass the fuzzer's limit on memory

_scratch = tempfile.TemporaryDirectory()
atexit.register(_scratch.cleanup)
_folder = Path(_scratch.name, "server")
leave_files(_folder)
_real = segment_path(_folder, 1).read_bytes()
_lineage = SegmentReader(io.BytesIO(_real), "real").header.lineage
_real_entries = [
    entry
    for record in SegmentReader(io.BytesIO(_real), "real").records(None)
    for entry in msgspec.msgpack.decode(record)
]
_real_records = [
    [msgspec.msgpack.encode([entry]) for entry in _real_entries if entry[0] == name]
    for name in (None, *new_tables())
]


def check(data):
    if len(data) < 3:
        return
    kind, rest = data[0] % len(KINDS), data[1:]
    if kind == SEGMENT:
        _check_segment(rest)
        return
    records = rest.split(BETWEEN) if kind in (RECORDS, FOLDER) else _edited(rest)
    (_check_records if kind in (RECORDS, EDITED_RECORDS) else _check_folder)(records)


def _check_segment(data):
    for length in (None, len(data), len(data) // 2):
        with contextlib.suppress(SnapshotError):
            reader = SegmentReader(io.BytesIO(data), "input")
            for record in reader.records(length):
                assert data[: reader.length].endswith(record)
            assert reader.header.synced <= reader.length <= len(data)
            assert length in (None, reader.length)


def _check_records(records):
    recovery = _new_recovery()
    for name, gate in recovery.gates.items():
        gate.contents.apply(SkipIds(FIRST_ID))
        recovery.filled[name] = gate
    try:
        for record in records:
            recovery.apply(record)
    except (*MALFORMED, MemoryError) as error:
        _abandon(recovery, error)
    else:
        _use(recovery)


def _check_folder(records):
    first = _segment(1, 0, records[: len(records) // 2])
    second = _segment(2, len(first), records[len(records) // 2 :])
    for number, data in enumerate([first, second], 1):
        path = segment_path(_folder, number)
        path.unlink(missing_ok=True)  # ext4 sends a file that is overwritten to the disk
        path.write_bytes(data)
    recovery = _new_recovery()
    try:
        recovery.run()
    except (SnapshotError, MemoryError) as error:
        _abandon(recovery, error)
    else:
        _use(recovery)


def _segment(number, previous_length, records):
    """What `SegmentWriter` would write, without its syncs."""
    header = segments._PREAMBLE.pack(segments._MAGIC, segments._VERSION)
    header += segments._PLACE.pack(_lineage, number, previous_length)
    body = b""
    for record in records:
        seed = segments._seed(_lineage, number, segments._RECORDS_AT + len(body))
        body += segments._LENGTH.pack(len(record))
        body += segments._CHECKSUM.pack(zlib.crc32(record, seed)) + record
    mark = segments._checked(segments._LENGTH.pack(segments._RECORDS_AT + len(body)))
    return segments._checked(header) + 2 * mark + body


def _new_recovery():
    gates = {name: table._gate for name, table in new_tables().items()}
    return Recovery(_folder / "server.snapshot", gates, Members(gates), journalled=True)


def _abandon(recovery, error):
    """A server that cannot start leaves its tables empty."""
    # As with a snapshot, a schema too large for this machine is no sign of damage.
    assert not isinstance(error, MemoryError) or "bytes" in str(error)
    for gate in recovery.filled.values():
        gate.contents.apply(Clear())
        assert not len(gate.contents.buffer)


def _use(recovery):
    for name, gate in recovery.filled.items():
        contents = gate.contents
        if contents.buffer.schema is None and not contents.accounts:
            continue
        if contents.core.stored_row_bytes > LARGEST_ROW:
            continue
        assert 0 <= contents.core.drawable <= len(contents.buffer) <= contents.buffer.capacity
        _save(name, gate, recovery.members)
        for author in list(contents.accounts):
            contents.apply(Leave(for_good=False), author)
        _draw(contents.buffer)


def _save(name, gate, members):
    file, clientele = io.BytesIO(), Clientele(members.lasting(), {name: Dealings.of(gate)})
    write_snapshot(file, ServerHeader([name], {}), [freeze_table(gate)], clientele)
    file.seek(0)
    file.readline()
    assert len(_snapshot.read(file).buffer) == len(gate.contents.buffer)


def _draw(buffer):
    draws = [functools.partial(buffer.sample, 1), functools.partial(buffer.sample, 4)]
    if isinstance(buffer, ReplayBuffer) and (buffer.schema or {}).get("episode") == EPISODE:
        draws.append(functools.partial(buffer.sample_windows, 1, length=2, by="episode", pad=True))
    for draw in reversed(draws):
        with contextlib.suppress(NotEnoughData):
            draw()


def _edited(script):
    """A table's real records, after an edit for each further three bytes, which seed it."""
    records = list(_real_records[script[0] % len(_real_records)])
    for start in range(2, min(len(script), 2 + 3 * MOST_EDITS), 3):
        random = Random(script[start : start + 3])
        at, to, chance = *random.choices(range(len(records)), k=2), random.random()
        if chance < 0.2:
            records.insert(to, records[at])
        elif chance < 0.3:
            records.insert(to, records.pop(at))
        elif chance < 0.4:
            records[at] = msgspec.msgpack.encode([])
        elif tree := msgspec.msgpack.decode(records[at]):
            mutate_tree(tree, random)
            records[at] = msgspec.msgpack.encode(tree)
    # A later change can hide what an edit did.
    return records[: len(records) - script[1] % len(records)]


def seeds():
    made = {entry[1][0] for entry in _real_entries}
    missing = {kind.__name__ for kind in typing.get_args(Change)} - made
    assert not missing, f"the server in journalled.py makes no {missing}"
    yield bytes([SEGMENT]) + _real
    yield bytes([SEGMENT]) + _segment(1, 0, _real_records[0])
    for table, records in enumerate(_real_records):
        yield bytes([RECORDS]) + BETWEEN.join(records)
        yield bytes([FOLDER]) + BETWEEN.join(records)
        yield bytes([EDITED_FOLDER, table, 0])
        for dropped in range(len(records)):
            yield bytes([EDITED_RECORDS, table, dropped])
            yield bytes([EDITED_RECORDS, table, dropped, 0, table, dropped])
