cimport numpy as cnp
from libc.stdint cimport int64_t


cdef class Shadow:
    cdef cnp.ndarray array, table
    cdef const char* data
    cdef char** blocks  # each block's copy, or NULL
    cdef readonly int64_t width, count  # an entry's bytes, and how many entries are shadowed
    cdef int64_t first, passed  # the index at position 0, and how many positions are done with
    cdef int shift  # a block has 2 ** shift entries
    cdef int64_t block_bytes  # what a copy costs
    cdef int64_t copied, uncopied  # how many blocks that the reader still needs are of each sort
    cdef bint has_failed

    # Call this before `count` entries in a row are written.
    cdef void keep(self, int64_t index, int64_t count) noexcept nogil

    cdef int64_t index_at(self, int64_t position) noexcept nogil
    cdef int64_t last_position(self, int64_t block) noexcept nogil
    cdef const char* source(self, int64_t index) noexcept nogil
    cdef cnp.ndarray room(self, int64_t count)


cdef inline void touch(Shadow shadow, int64_t index, int64_t count) noexcept nogil:
    """`keep`, for an array that has a shadow only while a snapshot is written."""
    if shadow is not None:
        shadow.keep(index, count)
