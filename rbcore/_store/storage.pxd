cimport numpy as cnp
from libc.stdint cimport int64_t

from rbcore._rows.outputs cimport Outputs
from rbcore._rows.packing cimport RowFormat
from rbcore._rows.schema cimport Rows, Schema
from rbcore._store.ledger cimport Ledger


cdef class BufferStorage:
    cdef str kind
    cdef dict settings
    cdef bint rows_stand_alone
    cdef Py_ssize_t stored_row_bytes, batch_row_bytes
    cdef str warning
    cdef Schema schema
    cdef RowFormat format
    cdef Ledger ledger
    cdef Outputs outputs

    cdef int open(self, Schema schema) except -1
    cdef int check_queue(self) except -1
    cdef int move_to_front(self, slots) except -1
    cdef int store(
        self, Rows rows, int64_t owner, Py_ssize_t start, Py_ssize_t stop
    ) except -1 nogil
    cdef Rows allocate(self, Py_ssize_t count, Py_ssize_t length)
    cdef void fetch(self, const int64_t* slots, Rows batch) noexcept nogil
    cdef dict arrange(self, Rows batch)
    cdef void patch(self, int64_t slot, Rows rows, Py_ssize_t row) noexcept nogil
    cdef int close_owner(self, int64_t owner) except -1
    cdef int clear(self) except -1
    cdef dict state(self)
    cdef dict room(self)
    cdef int restore(self, state) except -1


cdef class RowStorage(BufferStorage):
    cdef cnp.ndarray row_array, owner_array, blank_row
    cdef char* rows
    cdef int64_t* owners
    cdef bint has_owners
