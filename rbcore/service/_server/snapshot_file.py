"""The file of all of a server's tables, which docs/reference/snapshot-format.md describes."""

import os
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from rbcore import SnapshotError
from rbcore._snapshot import Frozen
from rbcore.service._journal.entries import MALFORMED, decode, encode
from rbcore.service._server.members import Join
from rbcore.service._table.saving import Dealings

_MAGIC = b"aionet-server"
_LONGEST_HEADER = 1 << 24
_TRAILER = struct.Struct("<QI")  # the length and the checksum of what follows


class JournalPlace(msgspec.Struct):
    """The first segment that follows a snapshot. Unless the snapshot is `closed`, that exists."""

    lineage: int
    segment: int
    closed: bool


class ServerHeader(msgspec.Struct, omit_defaults=True):
    tables: list[str]
    weights: dict[str, int]
    journal: JournalPlace | None = None


class Clientele(msgspec.Struct, array_like=True):
    """What follows the tables, if there is a journal."""

    members: list[Join]
    tables: dict[str, Dealings]


def write_snapshot(
    file: BinaryIO, header: ServerHeader, tables: Sequence[Frozen], clientele: Clientele | None
) -> None:
    """Write frozen tables, and close each as soon as it is done with."""
    text, version = msgspec.json.encode(header), 1 if clientele is None else 2
    file.write(b"%b %d %08x %b\n" % (_MAGIC, version, zlib.crc32(text), text))
    for table in tables:
        table.write(file)
        table.close()
    if clientele is not None:
        data = encode(clientele)
        file.write(_TRAILER.pack(len(data), zlib.crc32(data)) + data)


def read_header(file: BinaryIO, path: Path) -> ServerHeader:
    parts = file.readline(_LONGEST_HEADER).removesuffix(b"\n").split(b" ", 3)
    if len(parts) < 4 or parts[0] != _MAGIC:
        raise refusal(path, "it is damaged, or is not a server's snapshot. Put back a copy")
    _, version, checksum, text = parts
    if version not in (b"1", b"2"):
        raise refusal(path, "it is damaged, or comes from a newer release. Upgrade aionet-rl")
    if checksum != b"%08x" % zlib.crc32(text):
        raise refusal(path, "it is damaged: its first line fails the checksum. Put back a copy")
    try:
        header = msgspec.json.decode(text, type=ServerHeader)
    except MALFORMED:
        header = None
    if header is None or (header.journal is None) != (version == b"1"):
        raise refusal(path, "it is damaged: its first line is malformed. Put back a copy")
    return header


def read_end(file: BinaryIO, path: Path, header: ServerHeader) -> Clientele | None:
    """Read what follows the tables."""
    left = os.fstat(file.fileno()).st_size - file.tell() - _TRAILER.size
    if header.journal is None:
        if file.read(1):
            raise refusal(path, "it is damaged: bytes follow its end. Put back a copy")
        return None
    if left >= 0 and (trailer := _TRAILER.unpack(file.read(_TRAILER.size)))[0] == left:
        data = file.read()
        try:
            clientele = decode(data, Clientele) if zlib.crc32(data) == trailer[1] else None
        except MALFORMED:
            clientele = None
        if clientele is not None and list(clientele.tables) == header.tables:
            return clientele
    raise refusal(path, "it is damaged: its list of clients fails the checksum. Put back a copy")


def refusal(path: Path, cause_and_fix: str) -> SnapshotError:
    return SnapshotError(
        f"cannot load the snapshot {str(path)!r}: {cause_and_fix}, "
        "or move the file away to start empty."
    )
