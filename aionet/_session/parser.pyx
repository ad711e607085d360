"""Cuts incoming bytes into frames, and puts their messages into an inbox. It does no I/O."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_WRITE
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.mem cimport PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memmove

from aionet._codec.decoder cimport Decoder
from aionet._codec.segment cimport Segment
from aionet._codec.wire cimport *
from aionet._session.inbox cimport Inbox

from aionet._errors import ProtocolError

cnp.import_array()

cdef enum:
    BUFFER_BYTES = 262144
    # After a large message another is likely: read only its head, so that the rest goes
    # straight to its final memory.
    HEAD_READ_BYTES = 2048
    LARGE_MESSAGE_BYTES = 65536
    # What a decoded Python object is reckoned to take, beside its bytes.
    VALUE_COST = 128
    KEPT_REMAINDER_BYTES = 8192

# Parsers pass one buffer around, so that 500 connections do not each touch 256 KiB of their own.
cdef char* _spare = NULL


@cython.final
cdef class FrameParser:
    """Read into `space()`, call `advance`, then `parse`. Check `wanted` before reading on."""

    # Messages received whole; the end of the stream counts as one.
    cdef readonly int64_t received
    cdef readonly int64_t received_bytes
    # The peer's latest acknowledgement.
    cdef readonly int64_t acknowledged
    cdef readonly bint ended
    # The size of the message for which the inbox has no room, or 0.
    cdef readonly int64_t wanted

    cdef Inbox _inbox
    cdef Decoder _decoder
    cdef int64_t _max_bytes
    cdef char* _buffer
    cdef Py_ssize_t _capacity, _start, _end
    cdef bint _expect_large
    # The message whose bulk is arriving.
    cdef object _data
    cdef int64_t _frame_bytes
    cdef Py_ssize_t _bulk_index
    cdef char* _target
    cdef int64_t _target_left

    def __cinit__(self, Inbox inbox not None, int64_t max_message_bytes):
        self._inbox, self._max_bytes = inbox, max_message_bytes
        self._decoder = Decoder.__new__(Decoder)

    def __dealloc__(self):
        PyMem_Free(self._buffer)

    def share(self, Segment segment):
        self._decoder.segment = segment

    def restart(self):
        """Forget what a broken connection left unfinished: the peer sends it again."""
        PyMem_Free(self._buffer)
        self._buffer = NULL
        self._capacity = self._start = self._end = 0
        self.wanted = self._target_left = self._bulk_index = self.acknowledged = 0
        self._data = None
        self._decoder.bulk.clear()

    def release_buffer(self):
        """Give up the read buffer until the next `space`, unless much of it is in use."""
        global _spare
        cdef Py_ssize_t held = self._end - self._start
        if self._capacity != BUFFER_BYTES or held > KEPT_REMAINDER_BYTES:
            return
        cdef char* remainder = <char*>PyMem_Malloc(held)
        if remainder != NULL:
            memcpy(remainder, self._buffer + self._start, held)
            PyMem_Free(_spare)
            _spare, self._buffer = self._buffer, remainder
            self._start, self._end, self._capacity = 0, held, held

    def space(self):
        """Where the next bytes belong. The view is valid until the next call."""
        if self._target_left:
            return PyMemoryView_FromMemory(self._target, self._target_left, PyBUF_WRITE)
        cdef Py_ssize_t held = self._end - self._start
        if self._start:
            memmove(self._buffer, self._buffer + self._start, held)
            self._start, self._end = 0, held
        # The buffer grows with the bytes that arrive, never with the size announced.
        if self._capacity < BUFFER_BYTES:
            self._take_spare()
        elif held == self._capacity:
            self._resize(2 * held)
        elif self._capacity > BUFFER_BYTES and held < BUFFER_BYTES:
            self._resize(BUFFER_BYTES)
        cdef Py_ssize_t size = self._capacity - held
        if self._expect_large and held == 0:
            size = HEAD_READ_BYTES
        return PyMemoryView_FromMemory(self._buffer + held, size, PyBUF_WRITE)

    def advance(self, Py_ssize_t size):
        if self._target_left:
            self._fill(size)
        else:
            self._end += size

    def parse(self):
        """Deliver what has arrived. Stop at a control frame and return it; else return None.

        Raises:
            ProtocolError: the peer sent something that no aionet sends.
        """
        cdef int64_t size
        cdef Py_ssize_t held
        cdef const char* frame
        self.wanted = 0
        while True:
            held = self._end - self._start
            if self._target_left and held:
                size = min(held, self._target_left)
                memcpy(self._target, self._buffer + self._start, size)
                self._start += size
                self._fill(size)
                continue
            if held < SIZE_BYTES:
                return None
            size = load_int64(self._buffer + self._start)
            frame = self._buffer + self._start + SIZE_BYTES
            held -= SIZE_BYTES
            if size == 0:
                self._check_open()
                self._start += SIZE_BYTES
                self.ended = True
                self.received += 1
                continue
            if size < 0 or size > max(self._max_bytes, <int64_t>MAX_CONTROL_BYTES):
                raise self._bad_size(size)
            if held == 0:
                return None
            if frame[0] == KIND_MESSAGE:
                if not self._message(frame, size, held):
                    return None
                continue
            if frame[0] == KIND_SHARED_MESSAGE and self._decoder.segment is not None:
                if held < size or not self._shared_message(frame, size):
                    return None
                continue
            if size > MAX_CONTROL_BYTES or (frame[0] == KIND_ACK and size != ACK_BYTES):
                raise ProtocolError(f"a frame of kind {<uint8_t>frame[0]} has {size} bytes")
            if held < size:
                return None
            self._start += SIZE_BYTES + size
            if frame[0] != KIND_ACK:
                return frame[:size]
            self.acknowledged = max(self.acknowledged, load_int64(frame + 1))

    cdef bint _message(self, const char* frame, int64_t size, Py_ssize_t held) except -1:
        """Decode the frame's head. False if it has to wait, for bytes or for room."""
        self._check_open()
        if size > self._max_bytes or size < MESSAGE_HEADER_BYTES:
            raise self._bad_size(size)
        if not self._inbox.has_room(size):
            self.wanted = size
            return False
        if held < MESSAGE_HEADER_BYTES:
            return False
        cdef int64_t bulk = load_int64(frame + 6)
        if bulk < 0 or bulk > size - MESSAGE_HEADER_BYTES:
            raise ProtocolError(f"a frame of {size} bytes announces {bulk} bytes of arrays")
        if held < size - bulk:
            return False
        data = self._decoder.decode(frame, size - bulk, 0)
        self._start += SIZE_BYTES + size - bulk
        self._expect_large = bulk >= LARGE_MESSAGE_BYTES
        if bulk:
            self._data, self._frame_bytes = data, size
            self._target_next_buffer()
        else:
            self._deliver(data, size)
        return True

    cdef bint _shared_message(self, const char* frame, int64_t size) except -1:
        """Decode a whole frame, which counts as the plain one would. False if there is no room."""
        self._check_open()
        if size < MESSAGE_HEADER_BYTES + 8:
            raise self._bad_size(size)
        cdef int64_t bulk = load_int64(frame + 6), units = load_uint32(frame + size - 4)
        cdef int64_t head = size - 4 * (units + 1)
        if not units or head < MESSAGE_HEADER_BYTES or not 0 < bulk <= HALF_BYTES:
            raise ProtocolError(f"a frame of {size} bytes announces {bulk} in {units} shared arrays")
        if head + bulk > self._max_bytes:
            raise self._bad_size(head + bulk)
        if not self._inbox.has_room(head + bulk):
            self.wanted = head + bulk
            return False
        data = self._decoder.decode(frame, head, units)
        self._start += SIZE_BYTES + size
        self._expect_large = False
        self._deliver(data, head + bulk)
        return True

    cdef int _deliver(self, object data, int64_t size) except -1:
        self._inbox.push(data, size + VALUE_COST * self._decoder.value_count)
        self.received += 1
        self.received_bytes += SIZE_BYTES + size
        return 0

    cdef int _target_next_buffer(self) except -1:
        target = self._decoder.bulk[self._bulk_index]
        if type(target) is bytes:
            self._target, self._target_left = PyBytes_AS_STRING(target), len(target)
        elif type(target) is bytearray:
            self._target, self._target_left = PyByteArray_AS_STRING(target), len(target)
        else:
            self._target = cnp.PyArray_BYTES(<cnp.ndarray>target)
            self._target_left = cnp.PyArray_NBYTES(<cnp.ndarray>target)
        return 0

    cdef int _fill(self, int64_t size) except -1:
        self._target += size
        self._target_left -= size
        if self._target_left:
            return 0
        self._bulk_index += 1
        if self._bulk_index < len(self._decoder.bulk):
            return self._target_next_buffer()
        self._decoder.bulk.clear()
        data, self._data, self._bulk_index = self._data, None, 0
        return self._deliver(data, self._frame_bytes)

    cdef int _take_spare(self) except -1:
        global _spare
        if _spare == NULL:
            return self._resize(BUFFER_BYTES)
        if self._end:
            memcpy(_spare, self._buffer, self._end)
        PyMem_Free(self._buffer)
        self._buffer, self._capacity, _spare = _spare, BUFFER_BYTES, NULL
        return 0

    cdef int _resize(self, Py_ssize_t capacity) except -1:
        cdef char* buffer = <char*>PyMem_Realloc(self._buffer, capacity)
        if buffer == NULL:
            raise MemoryError(f"cannot allocate {capacity} bytes for a message")
        self._buffer, self._capacity = buffer, capacity
        return 0

    cdef inline int _check_open(self) except -1:
        if self.ended:
            raise ProtocolError("a message came after the end of the stream")
        return 0

    cdef object _bad_size(self, int64_t size):
        if size > self._max_bytes:
            return ProtocolError(
                f"a frame announces {size} bytes, but max_message_bytes is {self._max_bytes}"
            )
        return ProtocolError(f"a frame announces the impossible size {size}")
