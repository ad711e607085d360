"""A stream of bytes in checksummed chunks. No byte is handed on before it has been checked.

`Sections` is the side of it that a buffer's parts load from.
"""

import math
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rbcore._errors import SNAPSHOT_ADVICE, SnapshotError, require
from rbcore._primitives.memory import allocate

MAGIC = b"\x89RBCORE\n"
VERSION = 3
CHUNK = 4 << 20

_PREAMBLE = struct.Struct("<8sIQ")
_CHECKSUM = struct.Struct("<I")
_BLOCK_ROWS = 65536


class SnapshotWriter:
    """Writes a payload of `size` bytes."""

    def __init__(self, file: BinaryIO, size: int, version: int = 1) -> None:
        self._file = file
        # Mapped, so that it goes back to the system: malloc would keep it for the saving thread.
        self._chunk = allocate((min(size, CHUNK),), np.uint8).data
        self._used = 0
        self._left = size
        self._checksum = 0
        self._emit(memoryview(_PREAMBLE.pack(MAGIC, version, size)))

    def write(self, array: NDArray[Any]) -> None:
        # NumPy would let go of the GIL for each copy, and then wait for a busy thread's turn.
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        self._left -= len(data)
        assert self._left >= 0, "the payload is longer than announced"
        while len(data):
            count = min(len(data), len(self._chunk) - self._used)
            self._chunk[self._used : self._used + count] = data[:count]
            self._used += count
            data = data[count:]
            if self._used == CHUNK:
                self._flush()

    def finish(self) -> None:
        assert self._left == 0, "the payload is shorter than announced"
        if self._used:
            self._flush()

    def _flush(self) -> None:
        self._emit(self._chunk[: self._used])
        self._used = 0

    def _emit(self, data: memoryview) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        for part in data, memoryview(_CHECKSUM.pack(self._checksum)):
            while part:  # an unbuffered file may take only some
                part = part[self._file.write(part) :]


class SnapshotReader:
    """Reads a payload, of which `left` bytes remain. `alone` says that it must end the file."""

    def __init__(self, file: BinaryIO, alone: bool) -> None:
        self._file = file
        self._checksum = 0
        self._chunk: NDArray[np.uint8] = np.empty(0, np.uint8)
        start = file.tell()
        found = file.seek(0, os.SEEK_END) - start
        file.seek(start)
        if not MAGIC.startswith(file.read(len(MAGIC))):
            raise SnapshotError("it does not start as a snapshot does. Name a file from save().")
        file.seek(start)
        _, version, size = _PREAMBLE.unpack(self._next_chunk(_PREAMBLE.size).tobytes())
        if version > VERSION:
            raise SnapshotError(
                f"it has format version {version}, and this release reads up to {VERSION}. "
                "Upgrade aionet-rl."
            )
        require(version > 0, "there is no format version 0")
        self.version: int = version
        self.left: int = size
        needed = _PREAMBLE.size + size + _CHECKSUM.size * (1 + -(-size // CHUNK))
        if found < needed:
            raise SnapshotError(
                f"it is cut short, at {found:,} of {needed:,} bytes. {SNAPSHOT_ADVICE}"
            )
        require(found == needed or not alone, f"{found - needed:,} bytes follow its end")

    def read(self, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        require(nbytes <= self.left, f"it announces {nbytes:,} bytes where {self.left:,} are left")
        result = np.empty(shape, dtype)
        room = result.reshape(-1).view(np.uint8)
        while len(room):
            if not len(self._chunk):
                self._chunk = self._next_chunk(min(self.left, CHUNK))
            count = min(len(room), len(self._chunk))
            room[:count] = self._chunk[:count]
            room, self._chunk = room[count:], self._chunk[count:]
            self.left -= count
        return result

    def read_into(self, rows: NDArray[Any]) -> None:
        """Fill an array that need not be contiguous, with no second copy of all of it."""
        step = max(1, CHUNK // max(1, rows[:1].nbytes))
        for start in range(0, len(rows), step):
            block = rows[start : start + step]
            block[...] = self.read(block.dtype, *block.shape)

    def verify(self) -> None:
        """Check all that is left, and keep none of it."""
        while self.left:
            self.read(np.uint8, min(self.left, CHUNK))

    def _next_chunk(self, size: int) -> NDArray[np.uint8]:
        start = self._file.tell()
        data = self._file.read(size + _CHECKSUM.size)
        if len(data) < size + _CHECKSUM.size:
            raise SnapshotError(
                f"it is cut short, at {start + len(data):,} bytes. {SNAPSHOT_ADVICE}"
            )
        chunk = np.frombuffer(data, np.uint8, size)
        self._checksum = zlib.crc32(chunk.data, self._checksum)
        if (self._checksum,) != _CHECKSUM.unpack_from(data, size):
            raise SnapshotError(
                f"it is damaged: bytes {start:,} to {start + len(data):,} fail their checksum. "
                f"{SNAPSHOT_ADVICE}"
            )
        return chunk


class Sections:
    """Reads arrays that have an entry for each slot, oldest row first and a block at a time."""

    def __init__(self, stream: SnapshotReader, header: Mapping[str, Any]) -> None:
        self.stream = stream  # for whatever does not go by slot
        self._capacity = int(header["settings"]["capacity"])
        self._stored: int = header["stored"]
        self._oldest: int = header["head"] - self._stored

    def blocks(self, width: int = 1) -> Iterator[NDArray[np.int64]]:
        """Yield the stored slots, in blocks that suit entries of `width` bytes."""
        step = max(1, min(_BLOCK_ROWS, CHUNK // max(1, width)))
        for start in range(0, self._stored, step):
            positions = np.arange(start, min(start + step, self._stored))
            yield (positions + self._oldest) % self._capacity

    def read_slots(self, array: NDArray[Any]) -> None:
        for slots in self.blocks(array[:1].nbytes):
            array[slots] = self.stream.read(array.dtype, len(slots), *array.shape[1:])
