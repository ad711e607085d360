"""Cuts a DGL stream into messages. It does no I/O, and is driven as the native `Reader` is."""

from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aionet._codec.pool import empty_array
from aionet._codec.tensors import from_numpy
from aionet._dgl.codec import MIN_METADATA_BYTES, TensorHeader, decode_metadata
from aionet._errors import ProtocolError
from aionet._session.handshake import SIZE
from aionet._session.inbox import Inbox

_BUFFER_BYTES = 1 << 16
_OBJECT_COST = 256


class DglReader:
    acknowledged = 0

    def __init__(self, inbox: Inbox, max_message_bytes: int) -> None:
        self.received = self.received_bytes = 0
        self.ended = False
        self._inbox, self._max_bytes = inbox, max_message_bytes
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self.restart()

    def restart(self) -> None:
        self.wanted = 0
        self._held = self._buffer[:0]
        # A large array that is read into directly.
        self._target = self._buffer[:0]
        self._steps = self._read_stream()

    def rest(self) -> None:
        """Its buffer is small enough to keep."""

    def space(self) -> memoryview:
        return self._target or self._buffer

    def advance(self, size: int) -> None:
        if self._target:
            self._target = self._target[size:]
        else:
            self._held = self._buffer[:size]

    def parse(self) -> bytes | None:
        """Deliver what has arrived. DGL has no control frames to return."""
        next(self._steps, None)
        return None

    def _read_stream(self) -> Generator[None]:
        while size := SIZE.unpack((yield from self._read(SIZE.size)))[0]:
            yield from self._read_message(size)
        self.received += 1
        self.ended = True

    def _read_message(self, size: int) -> Generator[None]:
        if size < MIN_METADATA_BYTES:
            raise ProtocolError(f"a DGL message announces the impossible size {size}")
        yield from self._admit(size)
        message, headers = decode_metadata((yield from self._read(size)))
        size += sum(SIZE.size + header.nbytes for header in headers if header.nbytes)
        yield from self._admit(size)
        for header in headers:
            array = yield from self._read_array(header)
            try:
                tensor = from_numpy(array, header.torch_dtype) if header.torch_dtype else array
            except ImportError as error:
                raise ProtocolError(f"a bfloat16 tensor needs torch: {error}") from error
            message.tensors.append(tensor)
        self._inbox.push(message, size + _OBJECT_COST * (2 + len(headers)))
        self.received += 1
        self.received_bytes += SIZE.size + size

    def _admit(self, size: int) -> Generator[None]:
        if size > self._max_bytes:
            raise ProtocolError(
                f"a DGL message announces {size} bytes, but max_message_bytes is {self._max_bytes}"
            )
        while not self._inbox.has_room(size):
            self.wanted = size
            yield
        self.wanted = 0

    def _read(self, size: int) -> Generator[None, None, bytes]:
        """Memory grows with the bytes that arrive, never with the size announced."""
        pieces = []
        while size > len(self._held):
            pieces.append(bytes(self._held))
            size -= len(self._held)
            self._held = self._held[:0]
            while not self._held:
                yield
        last, self._held = self._held[:size], self._held[size:]
        return b"".join([*pieces, last])

    def _read_array(self, header: TensorHeader) -> Generator[None, None, NDArray[Any]]:
        if not header.nbytes:
            return np.empty(header.shape, header.dtype)
        [size] = SIZE.unpack((yield from self._read(SIZE.size)))
        if size != header.nbytes:
            raise ProtocolError(
                f"a DGL tensor's shape {header.shape} disagrees with its {size} bytes"
            )
        array = empty_array(header.shape, header.dtype)
        target = array.reshape(-1).view(np.uint8).data
        count = min(size, len(self._held))
        target[:count], self._held = self._held[:count], self._held[count:]
        self._target = target[count:]
        while self._target:
            yield
        self._target = self._buffer[:0]
        return array
