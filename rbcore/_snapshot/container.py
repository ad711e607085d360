"""A stream of bytes in checksummed chunks. No byte is handed on before it has been checked.

Errors here and in the other modules give only the cause: `read` puts the file's name before it.
"""

import math
import os
import struct
import zlib
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rbcore._errors import SnapshotError
from rbcore._primitives.memory import allocate

MAGIC = b"\x89RBCORE\n"
VERSION = 1
CHUNK = 4 << 20

_PREAMBLE = struct.Struct("<8sIQ")
_CHECKSUM = struct.Struct("<I")
_ADVICE = "Use another copy, or an earlier snapshot."


def invalid(fault: str) -> SnapshotError:
    return SnapshotError(f"it is invalid: {fault}. {_ADVICE}")


def require(condition: object, fault: str) -> None:
    if not condition:
        raise invalid(fault)


class Writer:
    """Writes a payload of `size` bytes."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        # Mapped, so that it goes back to the system: malloc would keep it for the saving thread.
        self._chunk = allocate((min(size, CHUNK),), np.uint8)
        self._used = 0
        self._left = size
        self._checksum = 0
        self._emit(memoryview(_PREAMBLE.pack(MAGIC, VERSION, size)))

    def write(self, array: NDArray[Any]) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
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
        self._emit(self._chunk[: self._used].data)
        self._used = 0

    def _emit(self, data: memoryview) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        for part in data, memoryview(_CHECKSUM.pack(self._checksum)):
            while part:  # an unbuffered file may take only some
                part = part[self._file.write(part) :]


class Reader:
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
        self.left: int = size
        needed = _PREAMBLE.size + size + _CHECKSUM.size * (1 + -(-size // CHUNK))
        if found < needed:
            raise SnapshotError(f"it is cut short, at {found:,} of {needed:,} bytes. {_ADVICE}")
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

    def verify(self) -> None:
        """Check all that is left, and keep none of it."""
        while self.left:
            self.read(np.uint8, min(self.left, CHUNK))

    def _next_chunk(self, size: int) -> NDArray[np.uint8]:
        start = self._file.tell()
        data = self._file.read(size + _CHECKSUM.size)
        if len(data) < size + _CHECKSUM.size:
            raise SnapshotError(f"it is cut short, at {start + len(data):,} bytes. {_ADVICE}")
        chunk = np.frombuffer(data, np.uint8, size)
        self._checksum = zlib.crc32(chunk.data, self._checksum)
        if (self._checksum,) != _CHECKSUM.unpack_from(data, size):
            raise SnapshotError(
                f"it is damaged: bytes {start:,} to {start + len(data):,} fail their checksum. "
                f"{_ADVICE}"
            )
        return chunk
