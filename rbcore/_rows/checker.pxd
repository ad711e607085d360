from rbcore._rows.packing cimport RowFormat
from rbcore._rows.schema cimport Rows, Schema


cdef class Checker:
    cdef str kind
    cdef double priority_limit
    cdef Schema schema  # None until it is known, and then never replaced
    cdef RowFormat format  # how rows of that schema are packed

    cdef int adopt(self, Schema schema) except -1
    cdef Schema propose(self, data, bint single)
    cdef Rows read(self, data, priorities, streams, bint single)
    cdef Rows read_patch(self, columns, Py_ssize_t count)
