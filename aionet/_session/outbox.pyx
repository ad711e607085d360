"""A peer's numbered frames, held from `send` until they are acknowledged. It does no I/O."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_READ
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from aionet._codec.encoder cimport Encoder
from aionet._codec.pool cimport pooled_array
from aionet._codec.segment cimport Segment
from aionet._codec.wire cimport *
from aionet._session.pacer cimport Pacer, now_nanoseconds

import numpy as np

from aionet._errors import ProtocolError

cnp.import_array()

cdef enum:
    BLOCK_BYTES = 65536
    # A burst is written once it has this many bytes, or is this old.
    BURST_BYTES = 196608
    BURST_NANOSECONDS = 200_000
    MAX_VIEWS = 64
    KEPT_FRAMES = 16384
    # Copying more at once would hold the loop for too long, so it goes through the socket.
    MAX_SHARED_BYTES = 67108864
    MAX_SHARED_ARRAYS = 2048

# What `offer` answers.
cdef enum:
    _QUEUED = 0
    _WRITE = 1
    _WAIT = 2

QUEUED, WRITE, WAIT = _QUEUED, _WRITE, _WAIT

cdef object _BYTE = np.dtype(np.uint8)


@cython.final
@cython.trashcan(True)
cdef class _Span:
    """A run of the outgoing stream, and the object whose memory holds it.

    One without data stands for bytes in shared memory, which count like any other.
    """

    cdef object owner
    cdef char* data
    cdef int64_t start, end
    cdef _Span following


@cython.final
cdef class Outbox(Pacer):
    """Frames are numbered from 0, and their bytes are one stream with offsets from 0."""

    cdef readonly int64_t queued, written, acknowledged
    cdef readonly int64_t queued_bytes
    # Whether the last frame is the end of the stream.
    cdef readonly bint ended
    # The size of the message for which there was no room.
    cdef readonly int64_t wanted
    cdef public int64_t max_message_bytes
    # While set, `offer` takes nothing: the channel has closed, or earlier sends are waiting.
    cdef public bint gated
    # While set, a write is due at the next loop turn, so small messages may wait for it.
    cdef public bint in_burst
    # How many messages to acknowledge to the peer.
    cdef public int64_t received
    # For a foreign protocol: turns a message into its bytes and arrays, in place of the encoder.
    cdef public object framer
    cdef public Segment segment

    cdef Encoder _encoder
    cdef int64_t _limit
    cdef int64_t _written_bytes, _acknowledged_bytes
    cdef int64_t _burst_end_bytes, _burst_deadline
    # The oldest span, the one being written, and the newest.
    cdef _Span _first, _cursor, _last
    # The block that small values are copied into.
    cdef cnp.ndarray _block
    cdef char* _free
    cdef Py_ssize_t _free_bytes
    # Where each unacknowledged frame ends.
    cdef int64_t* _ends
    cdef int64_t _ends_capacity
    # Control frames go between the numbered ones, and are never sent again.
    cdef bytes _control
    cdef bint _control_gathered
    cdef int64_t _received_told

    def __cinit__(self, int64_t limit, int64_t max_message_bytes):
        self._limit, self.max_message_bytes = limit, max_message_bytes
        self._encoder = Encoder.__new__(Encoder)
        self._first = self._cursor = self._last = _Span.__new__(_Span)
        self._control = b""

    def __init__(self, limit, max_message_bytes):
        self.reset()

    def __dealloc__(self):
        PyMem_Free(self._ends)

    @property
    def held_bytes(self):
        return self.queued_bytes - self._acknowledged_bytes

    cpdef bint has_room(self, int64_t size) noexcept:
        cdef int64_t held = self.queued_bytes - self._acknowledged_bytes
        return held == 0 or size <= self._limit - held

    def offer(self, data, bint copy):
        """The whole of a send that need not wait: QUEUED; WRITE, now; or WAIT, and not queued."""
        cdef int64_t now = now_nanoseconds()
        if self.gated or now > self.deadline or not self.put(data, copy):
            return _WAIT
        return _WRITE if self._should_write(now) else _QUEUED

    def should_write(self):
        return self._should_write(now_nanoseconds())

    cdef inline bint _should_write(self, int64_t now) noexcept:
        return (
            not self.in_burst
            or self.queued_bytes >= self._burst_end_bytes
            or now > self._burst_deadline
        )

    def measure(self, data):
        """The most that `data` could take in the queue. It raises what `put` would."""
        if self.framer is not None:
            return self._size_of(self.framer(data))
        self._encoder.encode(data, False)
        size = SIZE_BYTES + self._checked_size()
        self._encoder.release()
        return size

    cpdef bint put(self, object data, bint copy, bint overfill=False) except -1:
        """Queue all of a message, or none of it if there is no room and it may not `overfill`."""
        if self.framer is not None:
            return self._put_pieces(self.framer(data), copy)
        cdef Encoder encoder = self._encoder
        encoder.encode(data, copy)
        cdef int64_t size = self._checked_size()
        if not (overfill or self.has_room(SIZE_BYTES + size)):
            self.wanted = SIZE_BYTES + size
            encoder.release()
            return False

        # Allocate first, so that running out of memory leaves no half of a frame.
        cdef int slot = encoder.find_slot()
        cdef uint32_t layout_bytes = encoder.layout.size if slot < 0 else 0
        size -= encoder.layout.size - layout_bytes
        cdef int64_t head = SIZE_BYTES + size - encoder.bulk_bytes, places = 0
        if encoder.bulk_bytes:
            places = 4 * (len(encoder.bulk) + 1)
        self._reserve_frame()
        cdef char* target = self._reserve(head + places)
        cdef list bulk = None
        if encoder.bulk_bytes:
            bulk = self._share_bulk(target + head, places)
            if bulk is not None:
                size += places - encoder.bulk_bytes
            else:
                places = 0
                bulk = [
                    _array_span(_copy(array) if must_copy else array)
                    for array, must_copy in encoder.bulk
                ]
        if slot < 0:
            slot = encoder.take_slot()

        memcpy(target, &size, 8)
        target[8], target[9] = KIND_SHARED_MESSAGE if places else KIND_MESSAGE, <char>slot
        memcpy(target + 10, &layout_bytes, 4)
        memcpy(target + 14, &encoder.bulk_bytes, 8)
        target += SIZE_BYTES + MESSAGE_HEADER_BYTES
        if layout_bytes:
            memcpy(target, encoder.layout.data, layout_bytes)
        if encoder.values.size:
            memcpy(target + layout_bytes, encoder.values.data, encoder.values.size)
        self._commit(head + places)
        if bulk is not None:
            for span in bulk:
                self._link(<_Span>span)
        self._end_frame()
        encoder.release()
        return True

    cdef list _share_bulk(self, char* target, int64_t size):
        """Put the bulk in shared memory, and its places at `target`; or return None."""
        cdef uint32_t[MAX_SHARED_ARRAYS + 1] places
        cdef Encoder encoder = self._encoder
        if self.segment is None or encoder.bulk_bytes > MAX_SHARED_BYTES:
            return None
        assert len(encoder.bulk) <= MAX_SHARED_ARRAYS
        cdef _Span span = _Span.__new__(_Span)
        spans, span.end = [span], encoder.bulk_bytes - size
        if not (self.segment.is_open() and self.segment.put(encoder.bulk, places)):
            return None
        places[len(encoder.bulk)] = len(encoder.bulk)
        memcpy(target, places, size)
        return spans

    cdef bint _put_pieces(self, list pieces, bint copy) except -1:
        cdef int64_t size = self._size_of(pieces)
        if not self.has_room(size):
            self.wanted = size
            return False
        # Small pieces are joined, so that each does not cost a slot of a system call.
        cdef list spans = [], small = []
        for piece in pieces:
            if type(piece) is bytes or piece.nbytes < BULK_BYTES:
                small.append(piece if type(piece) is bytes else piece.tobytes())
                continue
            spans.append(_array_span(np.frombuffer(b"".join(small), np.uint8)))
            spans.append(
                _array_span(_copy(piece) if copy or not piece.flags.c_contiguous else piece)
            )
            small.clear()
        cdef bytes tail = b"".join(small)
        self._reserve_frame()
        if spans:
            spans.append(_array_span(np.frombuffer(tail, np.uint8)))
            for span in spans:
                self._link(<_Span>span)
        else:
            memcpy(self._reserve(len(tail)), <char*>tail, len(tail))
            self._commit(len(tail))
        self._end_frame()
        return True

    cdef int64_t _size_of(self, list pieces) except -1:
        size = sum([len(piece) if type(piece) is bytes else piece.nbytes for piece in pieces])
        if size - SIZE_BYTES > self.max_message_bytes:
            raise self._too_large(size - SIZE_BYTES)
        return size

    cdef object _too_large(self, size):
        return ValueError(
            f"the message takes {size} bytes, but max_message_bytes is {self.max_message_bytes}; "
            "split it, or raise the limit on both sides. Nothing was sent."
        )

    def put_end(self):
        """Queue the zero-size frame. It is numbered and acknowledged like a message."""
        cdef int64_t size = 0
        self._reserve_frame()
        memcpy(self._reserve(SIZE_BYTES), &size, SIZE_BYTES)
        self._commit(SIZE_BYTES)
        self._end_frame()
        self.ended = True

    def put_control(self, bytes frame):
        self._add_acknowledgement()
        self._control += frame

    def gather(self):
        """Views of what to write next, valid until the next call. Report with `advance`."""
        cdef list views = []
        cdef int64_t position = self._written_bytes, stop = self.queued_bytes, end
        cdef _Span span = self._cursor
        self._control_gathered = False
        if position == self._end_of(self.written):
            if not self._control:
                self._add_acknowledgement()
            elif self.received != self._received_told:
                stop = position  # a newer acknowledgement goes before any further message
            if self._control:
                views.append(self._control)
                self._control_gathered = True
        elif self._control or self.received != self._received_told:
            stop = self._end_of(self.written + 1)
        while position < stop and len(views) < MAX_VIEWS:
            if position == span.end:
                span = span.following
                continue
            end = min(span.end, stop)
            if span.data != NULL:
                views.append(PyMemoryView_FromMemory(
                    span.data + position - span.start, end - position, PyBUF_READ
                ))
            position = end
        if not views:
            self._begin_burst()
        return views

    def advance(self, int64_t size):
        cdef int64_t control_bytes, step
        if self._control_gathered:
            control_bytes = min(size, len(self._control))
            self._control = self._control[control_bytes:]
            size -= control_bytes
        while True:
            step = self._cursor.end - self._written_bytes
            if self._cursor.data != NULL:
                step = min(step, size)
                size -= step
            self._written_bytes += step
            if self._written_bytes < self._cursor.end or self._cursor.following is None:
                break
            self._cursor = self._cursor.following
        while self.written < self.queued and self._end_of(self.written + 1) <= self._written_bytes:
            self.written += 1
        self._begin_burst()

    def acknowledge(self, int64_t count):
        """Let go of the first `count` frames."""
        if not self.acknowledged <= count <= self.written:
            raise ProtocolError(f"it acknowledged {count} messages, of {self.written} written")
        self._release(count)

    def rewind(self, int64_t count):
        """Start a new connection, to a peer that holds the first `count` frames."""
        if not self.acknowledged <= count <= self.queued:
            raise ProtocolError(
                f"it claims to hold {count} messages, but {self.queued} were sent "
                f"and {self.acknowledged} acknowledged"
            )
        self._release(count)
        self.written, self._written_bytes = count, self._acknowledged_bytes
        self._cursor = self._first
        self._control = b""
        self._received_told = self.received

    def discard(self):
        """Free all memory, lent arrays included. The counts of frames stay."""
        self.gated = True
        self._first = self._cursor = self._last = _Span.__new__(_Span)
        self._first.start = self._first.end = self.queued_bytes
        self._written_bytes = self._acknowledged_bytes = self.queued_bytes
        self._block, self._free, self._free_bytes = None, NULL, 0

    cdef int64_t _checked_size(self) except -1:
        # The layout counts even when it is cached, so that a message always fits or never does.
        cdef int64_t size = (
            MESSAGE_HEADER_BYTES
            + self._encoder.layout.size + self._encoder.values.size + self._encoder.bulk_bytes
        )
        if size > self.max_message_bytes:
            self._encoder.release()
            raise self._too_large(size)
        return size

    cdef inline char* _reserve(self, Py_ssize_t size) except NULL:
        """Make the newest span end at `size` free bytes."""
        cdef _Span span
        cdef cnp.npy_intp length
        if size > self._free_bytes:
            length = max(size, <Py_ssize_t>BLOCK_BYTES)
            self._block = pooled_array(_BYTE, 1, &length, False, length)
            self._free, self._free_bytes = cnp.PyArray_BYTES(self._block), length
        if self._last.owner is not self._block:
            span = _Span.__new__(_Span)
            span.owner, span.data = self._block, self._free
            self._link(span)
        return self._free

    cdef inline void _commit(self, Py_ssize_t size) noexcept:
        self._free += size
        self._free_bytes -= size
        self.queued_bytes += size
        self._last.end = self.queued_bytes

    cdef void _link(self, _Span span) noexcept:
        """Append a span whose `end` is still its size."""
        span.start = self.queued_bytes
        span.end += span.start
        self.queued_bytes = span.end
        self._last.following = span
        self._last = span

    cdef inline int _reserve_frame(self) except -1:
        if self.queued - self.acknowledged == self._ends_capacity:
            self._resize_ends(max(2 * self._ends_capacity, 64))
        return 0

    cdef int _resize_ends(self, int64_t capacity) except -1:
        cdef int64_t frame
        cdef int64_t* ends = <int64_t*>PyMem_Malloc(capacity * sizeof(int64_t))
        if ends == NULL:
            raise MemoryError("cannot grow a send queue")
        for frame in range(self.acknowledged, self.queued):
            ends[frame & (capacity - 1)] = self._ends[frame & (self._ends_capacity - 1)]
        PyMem_Free(self._ends)
        self._ends, self._ends_capacity = ends, capacity
        return 0

    cdef inline void _end_frame(self) noexcept:
        self._ends[self.queued & (self._ends_capacity - 1)] = self.queued_bytes
        self.queued += 1

    cdef inline int64_t _end_of(self, int64_t count) noexcept:
        """The offset at which the first `count` frames end."""
        if count == self.acknowledged:
            return self._acknowledged_bytes
        return self._ends[(count - 1) & (self._ends_capacity - 1)]

    cdef int _release(self, int64_t count) except -1:
        self._acknowledged_bytes = self._end_of(count)
        self.acknowledged = count
        while self._first.end <= self._acknowledged_bytes and self._first is not self._last:
            if self._cursor is self._first:
                self._cursor = self._first.following
            self._first = self._first.following
        if count == self.queued:
            # The newest span stays as the anchor, but must not pin a large buffer.
            if self._block is not None and len(self._block) > BLOCK_BYTES:
                self._block, self._free, self._free_bytes = None, NULL, 0
            if self._last.owner is not self._block:
                self._last.owner = None
            if self._ends_capacity > KEPT_FRAMES:
                self._resize_ends(64)
        return 0

    cdef int _add_acknowledgement(self) except -1:
        cdef char[SIZE_BYTES + ACK_BYTES] frame
        cdef int64_t size = ACK_BYTES
        if self.received != self._received_told:
            memcpy(frame, &size, 8)
            frame[8] = KIND_ACK
            memcpy(frame + 9, &self.received, 8)
            self._control += frame[:SIZE_BYTES + ACK_BYTES]
            self._received_told = self.received
        return 0

    cdef inline void _begin_burst(self) noexcept:
        self._burst_end_bytes = self.queued_bytes + BURST_BYTES
        self._burst_deadline = now_nanoseconds() + BURST_NANOSECONDS


cdef cnp.ndarray _copy(cnp.ndarray array):
    cdef cnp.ndarray copy = pooled_array(
        array.dtype, array.ndim, array.shape, False, cnp.PyArray_NBYTES(array)
    )
    np.copyto(copy, array)
    return copy


cdef _Span _array_span(cnp.ndarray array):
    cdef _Span span = _Span.__new__(_Span)
    span.owner, span.data = array, cnp.PyArray_BYTES(array)
    span.end = cnp.PyArray_NBYTES(array)
    return span
