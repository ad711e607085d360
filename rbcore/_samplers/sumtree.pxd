cimport numpy as cnp
from libc.stdint cimport int64_t


cdef class SumTree:
    cdef readonly int64_t capacity
    cdef cnp.ndarray nodes
    cdef double* levels[24]  # the leaves first, and the total last
    cdef int top

    cdef void sum_range(self, int64_t slot, int64_t count) noexcept nogil
    cdef void sum_slots(self, const int64_t* slots, Py_ssize_t count) noexcept nogil
    cdef void descend(self, double* targets, int64_t* slots, Py_ssize_t count) noexcept nogil
