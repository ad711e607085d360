cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint64_t


cdef class SlotSet:
    cdef cnp.ndarray bit_array, count_array
    cdef uint64_t* words
    cdef int32_t* counts[8]  # each level counts 16 of the one before, and the first 16 words
    cdef int levels

    cdef void change(self, int64_t word, uint64_t bits) noexcept nogil
    cdef void add(self, int64_t slot, int64_t count) noexcept nogil
    cdef void discard(self, int64_t slot) noexcept nogil
    cdef int64_t select(self, int64_t rank) noexcept nogil
    cdef int64_t rank(self, int64_t slot) noexcept nogil
    cdef int64_t first_from(self, int64_t slot) noexcept nogil
    cdef int64_t last_before(self, int64_t slot) noexcept nogil


cdef inline int64_t size_of(SlotSet slots) noexcept nogil:
    return slots.counts[slots.levels - 1][0]


cdef inline bint contains(SlotSet slots, int64_t slot) noexcept nogil:
    return (slots.words[slot >> 6] >> (slot & 63)) & 1
