from libc.stdint cimport int64_t

from rbcore._rows.schema cimport Rows
from rbcore._store.groups cimport GroupIndex
from rbcore._store.storage cimport RowStorage


cdef class Indexes:
    cdef RowStorage storage
    cdef object sampler
    cdef dict fields
    cdef list kept  # the one used last comes first

    cdef GroupIndex groups_by(self, by)
    cdef Py_ssize_t find_field(self, by) except -1
    cdef int follow_insert(self, int64_t count) except -1
    cdef int follow_update(self, const int64_t* ids, Rows rows) except -1
    cdef void follow_removals(self, const int64_t* slots, Py_ssize_t count) noexcept
    cdef void follow_priorities(
        self, const int64_t* slots, const double* priorities, Py_ssize_t count
    ) noexcept
