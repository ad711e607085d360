cimport numpy as cnp
from libc.stdint cimport int64_t

cdef struct Run:
    int64_t place, first_id


cdef class IdRuns:
    cdef int64_t regular_from  # from this place on, a row's id is its place
    cdef cnp.ndarray array
    cdef Run* runs  # newest first, beginning with the regular one
    cdef Py_ssize_t count
    cdef bint is_shared  # a snapshot is reading `items`, so the array must not change

    # These two are for values below `regular_from`, and return -1 for one that is in no run.
    cdef int64_t place_of(self, int64_t row_id) noexcept nogil
    cdef int64_t id_at(self, int64_t place) noexcept nogil

    # Raise every id and place.
    cdef int skip(self, int64_t count) except -1
    # Raise the places of the rows from `oldest` up to `next_id`, but not their ids.
    cdef int jump(self, int64_t oldest, int64_t next_id, int64_t count) except -1
    # The rows before the place `end` are now just these, oldest first.
    cdef int replace_before(self, int64_t end, cnp.ndarray ids) except -1

    # A row of place and first id for each run, oldest first.
    cdef cnp.ndarray items(self)
    cdef int reset(self, items) except -1
    cdef int reserve(self, Py_ssize_t more) except -1
    cdef void drop_before(self, int64_t place) noexcept
