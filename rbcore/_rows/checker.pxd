from libc.stdint cimport int64_t

from rbcore._rows.packing cimport RowFormat
from rbcore._rows.schema cimport Rows, Schema


cdef class Checker:
    cdef str kind
    cdef double priority_limit
    cdef object capacity_bytes, message_bytes  # each is None, or the most for one row
    cdef int64_t compressed_bytes  # of a row's fixed fields, which count against the first
    cdef public tuple late  # the fields that rows come without
    cdef Schema schema  # None until it is known, and then never replaced
    cdef RowFormat format  # how rows of that schema are packed

    cdef int adopt(self, Schema schema) except -1
    cdef Schema propose(self, data, bint single)
    cdef Rows read(self, data, priorities, streams, bint single)
    cdef Rows check_sizes(self, Rows rows)
    cdef Rows read_patch(self, columns, Py_ssize_t count)
    cdef Py_ssize_t index_of(self, Rows rows, str name, Py_ssize_t start, Py_ssize_t stop) except -1
