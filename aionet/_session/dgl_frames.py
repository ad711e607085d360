"""DGL's frames: one of metadata, then one for each tensor that has elements. It does no I/O."""

import math
import struct
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aionet._codec.pool import empty_array
from aionet._codec.tensors import from_numpy, is_tensor, to_numpy
from aionet._errors import ProtocolError
from aionet._session.handshake import SIZE
from aionet._session.inbox import Inbox
from aionet.dgl import RPCMessage

# service_id, msg_seq, client_id, server_id, the length of data
_HEAD = struct.Struct("<iqiiQ")
_TENSOR_COUNT = struct.Struct("<Q")
# dimensions, type code, bits, lanes; then the shape and a shared-memory flag
_TENSOR = struct.Struct("<iBBH")
# group_id, the number of data frames
_TAIL = struct.Struct("<ii")

MIN_METADATA_BYTES = _HEAD.size + _TENSOR_COUNT.size + _TAIL.size
MAX_TENSORS = 65536
_MAX_DIMENSIONS = 64
_BUFFER_BYTES = 1 << 16
_OBJECT_COST = 256
_BFLOAT16 = (4, 16)
_DTYPES = {
    (code, bits): np.dtype(f"<{kind}{bits // 8}")
    for code, kind in enumerate("iuf")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("f", 8)
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class TensorHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    torch_dtype: str
    nbytes: int


def encode(message: object) -> list[bytes | NDArray[Any]]:
    """The pieces of the stream. Arrays may share memory with the message's."""
    if not isinstance(message, RPCMessage):
        raise TypeError(
            f"protocol='dgl' sends aionet.dgl.RPCMessage, not {type(message).__name__}. "
            "Nothing was sent."
        )
    if not isinstance(message.data, bytes | bytearray) or not isinstance(
        message.tensors, list | tuple
    ):
        raise TypeError("an RPCMessage's data is bytes, and its tensors a list. Nothing was sent.")
    if len(message.tensors) > MAX_TENSORS:
        raise ValueError(f"an RPCMessage has at most {MAX_TENSORS} tensors. Nothing was sent.")
    headers = []
    frames: list[bytes | NDArray[Any]] = []
    for index, tensor in enumerate(message.tensors):
        array, code = _plain_array(tensor, index)
        shape = struct.pack(f"<{array.ndim}qx", *array.shape)
        headers.append(_TENSOR.pack(array.ndim, *code, 1) + shape)
        if array.size:
            frames += [SIZE.pack(array.nbytes), array]
    try:
        ids = (message.service_id, message.msg_seq, message.client_id, message.server_id)
        head = _HEAD.pack(*ids, len(message.data))
        tail = _TAIL.pack(message.group_id, len(frames) // 2)
    except struct.error:
        raise ValueError(
            "an RPCMessage's ids are 32-bit integers, and msg_seq is 64-bit. Nothing was sent."
        ) from None
    metadata = b"".join([head, message.data, _TENSOR_COUNT.pack(len(headers)), *headers, tail])
    return [SIZE.pack(len(metadata)) + metadata, *frames]


def _plain_array(tensor: object, index: int) -> tuple[NDArray[Any], tuple[int, int]]:
    def refusal(what: str) -> str:
        return f"cannot send tensors[{index}] to DGL: it is {what}. Nothing was sent."

    torch_dtype = ""
    if is_tensor(tensor):
        try:
            tensor, torch_dtype = to_numpy(tensor)
        except TypeError as error:
            raise TypeError(refusal(str(error))) from None
    if type(tensor) is not np.ndarray:
        raise TypeError(refusal(f"a {type(tensor).__name__}; pass an array or a tensor"))
    # DGL's receiver mixes up the tensors after a 0-d one, and crashes on shapes such as (3, 0).
    if tensor.ndim == 0:
        raise ValueError(refusal("0-d, which DGL misreads; give it the shape (1,)"))
    if tensor.size == 0 and len(tensor):
        raise ValueError(refusal(f"of shape {tensor.shape}, which crashes DGL; put the 0 first"))
    # DGL's own sender turns bool into uint8.
    dtype = np.dtype(np.uint8) if tensor.dtype == bool else tensor.dtype.newbyteorder("<")
    if torch_dtype not in ("", "bfloat16") or dtype not in _CODES:
        raise TypeError(refusal(f"of dtype {torch_dtype or dtype}; use integers or floats"))
    return tensor.astype(dtype, copy=False), _BFLOAT16 if torch_dtype else _CODES[dtype]


def decode_metadata(frame: bytes) -> tuple[RPCMessage, list[TensorHeader]]:
    """The message without its tensors. Raises ProtocolError."""
    try:
        *ids, data_bytes = _HEAD.unpack_from(frame)
        position = _HEAD.size + data_bytes
        [count] = _TENSOR_COUNT.unpack_from(frame, position)
        if count > MAX_TENSORS:
            raise ProtocolError(f"a DGL message announces {count} tensors")
        position += _TENSOR_COUNT.size
        headers = []
        for _ in range(count):
            header, position = _tensor_header(frame, position)
            headers.append(header)
        group_id, data_frames = _TAIL.unpack(frame[position:])
    except (struct.error, OverflowError):
        raise ProtocolError("a DGL message's metadata disagrees with its size") from None
    if data_frames != sum(header.nbytes > 0 for header in headers):
        raise ProtocolError(f"a DGL message's shapes disagree with its {data_frames} data frames")
    service_id, msg_seq, client_id, server_id = ids
    data = frame[_HEAD.size : _HEAD.size + data_bytes]
    return RPCMessage(service_id, msg_seq, client_id, server_id, data, [], group_id), headers


def _tensor_header(frame: bytes, position: int) -> tuple[TensorHeader, int]:
    ndim, code, bits, lanes = _TENSOR.unpack_from(frame, position)
    is_bfloat16 = (code, bits) == _BFLOAT16
    dtype = _DTYPES.get((0, 16) if is_bfloat16 else (code, bits))
    if dtype is None or lanes != 1:
        raise ProtocolError(f"a DGL tensor has type code {code}, {bits} bits and {lanes} lanes")
    if not 0 <= ndim <= _MAX_DIMENSIONS:
        raise ProtocolError(f"a DGL tensor has {ndim} dimensions")
    *shape, is_shared = struct.unpack_from(f"<{ndim}qB", frame, position + _TENSOR.size)
    if is_shared:
        raise ProtocolError("a DGL tensor lies in shared memory, which a socket cannot carry")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * dtype.itemsize >= 1 << 63:
        raise ProtocolError(f"a DGL tensor has the impossible shape {shape}")
    nbytes = math.prod(shape) * dtype.itemsize
    header = TensorHeader(tuple(shape), dtype, "bfloat16" if is_bfloat16 else "", nbytes)
    return header, position + _TENSOR.size + 8 * ndim + 1


class DglParser:
    """Cuts a DGL stream into messages. It is driven as `FrameParser` is."""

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

    def release_buffer(self) -> None:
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
