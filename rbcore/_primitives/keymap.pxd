cimport numpy as cnp
from libc.stdint cimport int64_t

from rbcore._primitives.shadow cimport Shadow

cdef extern from "<stdint.h>":
    const int64_t ABSENT "INT64_MIN"

cdef struct Entry:
    int64_t owner, key, value


cdef class KeyMap:
    cdef cnp.ndarray table, outgrown
    cdef Entry* entries
    cdef Py_ssize_t mask, count
    cdef Shadow shadow  # of the table, or None

    cdef Py_ssize_t home(self, int64_t owner, int64_t key) noexcept nogil
    cdef Entry* find(self, int64_t owner, int64_t key) noexcept nogil
    cdef int64_t get(self, int64_t owner, int64_t key) noexcept nogil
    cdef int put(self, int64_t owner, int64_t key, int64_t value) except -1 nogil
    cdef int grow(self) except -1 nogil
    cdef void remove(self, int64_t owner, int64_t key) noexcept nogil
    cdef int remove_owner(self, int64_t owner) except -1
    cdef cnp.ndarray items(self)
    cdef Shadow freeze(self)
    cdef int reset(self, items) except -1
