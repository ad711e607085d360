"""Writing a snapshot of one moment, while the buffer goes on."""

from collections.abc import Mapping
from typing import Any, BinaryIO

from rbcore._buffer import ArrayBuffer
from rbcore._snapshot.container import SnapshotWriter
from rbcore._snapshot.header import describe, encode, version_of


class Frozen:
    """A buffer as it was at `freeze`. It must be written or closed, as the next freeze waits."""

    def __init__(self, buffer: ArrayBuffer, metadata: Mapping[str, Any] | None) -> None:
        self._core = buffer._core
        self._description = describe(buffer)
        self._metadata = dict(metadata or {})
        self._moment = self._core.freeze()

    def write(self, file: BinaryIO) -> None:
        """Write the snapshot at the file's position, from any thread, and then close.

        Raises:
            ValueError: it was closed before the end.
        """

        def begin(entries: dict[str, Any], counts: dict[str, int]) -> SnapshotWriter:
            header = self._description | entries | {"metadata": self._metadata} | counts
            text = encode(header)
            size = len(text) + self._core.measure(header)
            writer = SnapshotWriter(file, size, version_of(header))
            writer.write(text)
            return writer

        try:
            writer = self._core.save(self._moment, begin)
        finally:
            self.close()
        writer.finish()

    def close(self) -> None:
        """Stop keeping the old state. Closing again does nothing."""
        self._core.thaw(self._moment)


def freeze(buffer: ArrayBuffer, metadata: Mapping[str, Any] | None = None) -> Frozen:
    """Fix the moment of a snapshot, and copy nothing. It waits while the buffer is frozen already.

    Args:
        buffer: the buffer, which stays in use.
        metadata: a dict that JSON can hold. Its values must not change until it is written.
    """
    return Frozen(buffer, metadata)
