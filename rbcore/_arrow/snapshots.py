"""One buffer out of a snapshot, which may be a server's."""

import os
import warnings
from pathlib import Path

from rbcore import _snapshot
from rbcore._buffer import ArrayBuffer
from rbcore._errors import SnapshotError
from rbcore._snapshot.container import SnapshotReader
from rbcore.service._journal.segments import holds_changes, segments_in
from rbcore.service._server.snapshot_file import read_header

_SERVER_MAGIC = b"aionet-server"
_MOST_IN_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


def load_buffer(path: str | os.PathLike[str], table: str | None, scratch: Path) -> ArrayBuffer:
    """The rows of a large snapshot are kept in the folder `scratch`, not in memory."""
    name = os.fsdecode(path)
    with open(name, "rb") as file:
        folder = scratch if os.fstat(file.fileno()).st_size > _MOST_IN_MEMORY else None
        is_servers = file.read(len(_SERVER_MAGIC)) == _SERVER_MAGIC
        file.seek(0)
        if not is_servers:
            if table is not None:
                raise SnapshotError(f"{name!r} is not a server's snapshot. Name no table.")
            return _snapshot.read(file, alone=True, storage_dir=folder).buffer
        header = read_header(file, Path(name))
        if table not in header.tables:
            fault = "is a server's snapshot" if table is None else f"has no table {table!r}"
            raise SnapshotError(f"{name!r} {fault}. Name one of {header.tables} with table=.")
        for _ in range(header.tables.index(table)):
            try:
                SnapshotReader(file, alone=False).verify()
            except SnapshotError as error:
                raise SnapshotError(f"cannot load the snapshot {name!r}: {error}") from None
        if header.journal is not None and _has_changes(Path(name).parent, header.journal.segment):
            warnings.warn(
                f"changes since {name!r} was taken are in its server's journal, and are left out. "
                "To have them, let that server exit cleanly first.",
                RuntimeWarning,
                stacklevel=3,
            )
        return _snapshot.read(file, storage_dir=folder).buffer


def _has_changes(folder: Path, first: int) -> bool:
    segments = (path for number, path in segments_in(folder).items() if number >= first)
    try:
        return any(map(holds_changes, segments))
    except FileNotFoundError:  # a running server has just replaced it with a newer snapshot
        return True
