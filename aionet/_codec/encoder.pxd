cimport numpy as cnp
from libc.stdint cimport int64_t

from aionet._codec.wire cimport Tag


cdef struct Scratch:
    char* data
    Py_ssize_t size
    Py_ssize_t capacity


cdef class Encoder:
    # What the last `encode` made.
    cdef Scratch layout
    cdef Scratch values
    cdef list bulk
    cdef int64_t bulk_bytes

    cdef Py_ssize_t _count
    cdef dict _slots
    cdef list _layouts
    cdef int _next_slot
    cdef int _last_slot

    cdef int encode(self, object data, bint copy) except -1
    cdef int find_slot(self) except -2
    cdef int take_slot(self) except -1
    cdef void release(self) noexcept

    cdef int _value(self, object value, int depth, bint is_key, bint copy) except -1
    cdef int _rare_value(self, object value, int depth, bint is_key, bint copy) except -1
    cdef int _dict(self, dict value, int depth, bint copy) except -1
    cdef int _sequence(self, Tag tag, object value, int depth, bint is_key, bint copy) except -1
    cdef int _array(self, cnp.ndarray value, bint copy) except -1
    cdef int _scalar(self, object value) except -1
    cdef int _text(self, Tag tag, str value) except -1
    cdef int _sized(self, Tag tag, const char* source, int64_t size) except -1
    cdef int _bulk_bytes(self, Tag tag, object value, bint must_copy) except -1
