cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from rbcore._samplers.base cimport Selector
from rbcore._store.groups cimport GroupIndex
from rbcore._store.ledger cimport Ledger


cdef class RunDraw:
    cdef GroupIndex groups
    cdef Ledger ledger
    cdef Selector selector
    cdef Py_ssize_t count, length, start_length, drawn, size, spent
    cdef bint replace
    cdef uint64_t random[4]
    cdef cnp.ndarray slot_array
    cdef int64_t* slots  # run after run, with NONE for padding
    cdef int64_t* starts
    cdef int64_t* ends  # of each whole group, in `slots`
    cdef double* masses

    cdef bint is_possible(self) except -1
    cdef bint is_ruled_out(self) noexcept
    cdef bint choose(self) except -1
    cdef int reserve(self, Py_ssize_t size) except -1
    cdef void walk_windows(self, Py_ssize_t count) noexcept
    cdef int walk_group(self) except -1
    cdef void spend(self) noexcept
    cdef void keep(self) noexcept
    cdef void undo(self) noexcept
    cdef void put_back_starts(self) noexcept
