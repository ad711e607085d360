"""The journal's files, which docs/reference/journal-format.md describes. Every call here blocks."""

import contextlib
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from aionet._internal import replacing
from rbcore import SnapshotError

_MAGIC = b"\x89AIOJNL\n"
_VERSION = 1
LOCK = ".lock"  # the folder's, in which the newest segment is noted too
_NAME = re.compile(r"journal-([0-9]{8,18})")

_PREAMBLE = struct.Struct("<8sI")  # the magic bytes, and the version
_PLACE = struct.Struct("<QQQ")  # the lineage, the segment's number, and the length of the last one
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_MARK_BYTES = _LENGTH.size + _CHECKSUM.size
_MARKS_AT = _PREAMBLE.size + _PLACE.size + _CHECKSUM.size
_RECORDS_AT = _MARKS_AT + 2 * _MARK_BYTES
_LIST = struct.Struct(">BI")  # how MessagePack begins a list, after the byte 0xDD

# A sync that lengthens its file takes about twice as long, so zeros are written ahead of records.
_MOST_AHEAD = 1 << 20
_AHEAD_SHARE = 1 / 8  # of the file
_LEAST_RECORDS_AHEAD = 6  # for fewer, writing everything twice costs more than it saves


class SegmentHeader(NamedTuple):
    lineage: int  # shared by a snapshot and the segments that follow from it
    number: int
    previous_length: int
    synced: int


def segments_in(folder: Path) -> dict[int, Path]:
    """Return the journal's files by their numbers, in order."""
    found = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    return dict(sorted((int(name[1]), folder / name[0]) for name in found))


def segment_path(folder: Path, number: int) -> Path:
    return folder / f"journal-{number:08}"


def holds_changes(path: Path) -> bool:
    return path.stat().st_size > _RECORDS_AT


def remove_segments(folder: Path, below: float) -> None:
    for number, path in segments_in(folder).items():
        if number < below:
            path.unlink()


def newest_noted(folder: Path, lineage: int) -> int:
    """The last segment that is known to have been begun, so that its loss shows; or 0."""
    note = (folder / LOCK).read_bytes() if (folder / LOCK).exists() else b""
    if len(note) != _PLACE.size + _CHECKSUM.size or not _passes(note):
        return 0
    noted_lineage, number, _ = _PLACE.unpack_from(note)
    return int(number) if noted_lineage == lineage else 0


def sync_segment(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


class SegmentWriter:
    """A new segment, which is on disk, under its name, once this has been made.

    Attributes:
        length: where its records end.
        size: where the file ends, after any zeros.
    """

    def __init__(self, folder: Path, lineage: int, number: int, previous_length: int) -> None:
        self.number = number
        self.length = self.size = _RECORDS_AT
        self.path = segment_path(folder, number)
        self._lineage, self._records = lineage, 0
        header = _PREAMBLE.pack(_MAGIC, _VERSION) + _PLACE.pack(lineage, number, previous_length)
        with replacing(self.path) as file:
            file.write(_checked(header) + 2 * _checked(_LENGTH.pack(_RECORDS_AT)))
        with contextlib.suppress(OSError), (folder / LOCK).open("r+b") as file:
            file.write(_checked(_PLACE.pack(lineage, number, previous_length)))
        self._descriptor = os.open(self.path, os.O_WRONLY)

    @property
    def is_removed(self) -> bool:
        return os.fstat(self._descriptor).st_nlink == 0

    def append(self, entries: Sequence[bytes]) -> None:
        """Put the entries on disk, as one record. After an error, only `close` may follow."""
        # Few calls, since after each this thread has to win the GIL back from the loop.
        record = bytearray().join([bytes(_MARK_BYTES), _LIST.pack(0xDD, len(entries)), *entries])
        seed, end = _seed(self._lineage, self.number, self.length), self.length + len(record)
        _LENGTH.pack_into(record, 0, len(record) - _MARK_BYTES)
        checksum = zlib.crc32(memoryview(record)[_MARK_BYTES:], seed)
        _CHECKSUM.pack_into(record, _LENGTH.size, checksum)
        if end > self.size:
            ahead = min(int(end * _AHEAD_SHARE), _MOST_AHEAD)
            if ahead >= _LEAST_RECORDS_AHEAD * len(record):
                record += bytes(ahead)
        try:
            self._write(record, self.length)
            os.fdatasync(self._descriptor)
            # This lets a reader tell damage from a torn end. The next sync takes it along.
            mark = _checked(_LENGTH.pack(end))
            self._write(mark, _MARKS_AT + self._records % 2 * _MARK_BYTES)
        except OSError:
            with contextlib.suppress(OSError):  # so that a change that raised does not come back
                os.ftruncate(self._descriptor, self.length)
            raise
        self.length, self.size = end, max(self.size, self.length + len(record))
        self._records += 1

    def close(self) -> None:
        os.close(self._descriptor)

    def _write(self, data: bytes | bytearray, offset: int) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.pwrite(self._descriptor, rest, offset + len(data) - len(rest)) :]


class SegmentReader:
    """Gives a segment's whole records. `length` is where the last one that it gave ends."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self._size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self.header = self._read_header(file.read(_RECORDS_AT))
        self.length = _RECORDS_AT

    def records(self, length: int | None) -> Iterator[bytes]:
        """Yield the first `length` bytes' records, or with None all that come before a torn end."""
        while (length is None or self.length < length) and (record := self._next()) is not None:
            yield record
        if self.length < self.header.synced or length not in (None, self.length):
            raise self.damage(f"the record at byte {self.length:,} is cut short or spoilt")

    def damage(self, cause: str) -> SnapshotError:
        return SnapshotError(
            f"cannot load the journal {self._name!r}: it is damaged: {cause}. Put back a copy. "
            "Without one, move the journal's files away, and start once without a journal; that "
            "loses the changes since the snapshot."
        )

    def _next(self) -> bytes | None:
        prefix = self._file.read(_MARK_BYTES)
        if len(prefix) < _MARK_BYTES:
            return None
        (size,), (checksum,) = _LENGTH.unpack(prefix[:8]), _CHECKSUM.unpack(prefix[8:])
        if not _LIST.size <= size <= self._size - self.length - _MARK_BYTES:
            return None
        record = self._file.read(size)
        seed = _seed(self.header.lineage, self.header.number, self.length)
        if zlib.crc32(record, seed) != checksum:
            return None
        self.length += _MARK_BYTES + size
        return record

    def _read_header(self, data: bytes) -> SegmentHeader:
        if len(data) < _RECORDS_AT or not data.startswith(_MAGIC):
            raise self.damage("it does not start as a journal does")
        _, version = _PREAMBLE.unpack_from(data)
        if version > _VERSION:
            raise SnapshotError(
                f"cannot load the journal {self._name!r}: it has format version {version}, from a "
                f"newer release, and this one reads up to {_VERSION}. Upgrade aionet-rl."
            )
        marks = [data[at : at + _MARK_BYTES] for at in range(_MARKS_AT, _RECORDS_AT, _MARK_BYTES)]
        # The two marks are written in turn, so a torn write spoils one at most.
        synced = [_LENGTH.unpack(mark[:8])[0] for mark in marks if _passes(mark)]
        if not (version and synced and _passes(data[:_MARKS_AT])):
            raise self.damage("its header fails the checksum")
        lineage, number, previous_length = _PLACE.unpack_from(data, _PREAMBLE.size)
        return SegmentHeader(lineage, number, previous_length, max(synced))


def _checked(data: bytes) -> bytes:
    return data + _CHECKSUM.pack(zlib.crc32(data))


def _passes(data: bytes) -> bool:
    return _checked(data[: -_CHECKSUM.size]) == data


def _seed(lineage: int, number: int, offset: int) -> int:
    """Ties a record to its place, so that a stale block of another file cannot pass for one."""
    return zlib.crc32(_PLACE.pack(lineage, number, offset))
