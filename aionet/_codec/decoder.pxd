from libc.stdint cimport int64_t

from aionet._codec.layout cimport Layout, Step


cdef class Decoder:
    # Left by `decode`: the message's number of values, and the buffers still to be filled.
    cdef Py_ssize_t value_count
    cdef list bulk

    cdef list _layouts
    cdef Step* _step
    cdef const char* _next
    cdef const char* _end
    cdef int64_t _bulk_left

    cdef object decode(self, const char* head, Py_ssize_t size)
    cdef Layout _layout(self, int slot, Py_ssize_t size)
    cdef int _check_bulk(self, Layout layout, int64_t announced) except -1
    cdef const char* _take(self, int64_t size) except NULL
    cdef object _value(self)
    cdef object _sized(self, Step* step)
    cdef object _array(self, Step* step)
