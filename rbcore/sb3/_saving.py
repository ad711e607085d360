"""A buffer as a zstd stream of its snapshot.

SB3 saves with pickle, which keeps all that it writes in memory. A plain snapshot of compressed
frames would take ten times the room of the buffer.
"""

import io
import tempfile
from typing import Any

import zstandard

from rbcore._buffer import TransitionBuffer
from rbcore._errors import SnapshotError
from rbcore._snapshot import read, write


def pack(rows: TransitionBuffer) -> bytes:
    packed = io.BytesIO()
    with zstandard.ZstdCompressor(level=1).stream_writer(packed, closefd=False) as file:
        write(rows, file)
    return packed.getvalue()


def unpack(packed: bytes, storage_dir: str | None) -> Any:
    with tempfile.TemporaryFile(dir=storage_dir) as file:  # a snapshot's reader seeks
        try:
            zstandard.ZstdDecompressor().copy_stream(io.BytesIO(packed), file)
        except zstandard.ZstdError as error:
            raise SnapshotError(f"the saved replay buffer is damaged: {error}") from None
        file.seek(0)
        return read(file, alone=True, storage_dir=storage_dir).buffer
