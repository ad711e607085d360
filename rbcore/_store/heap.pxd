# Values of any size, side by side in blocks. A value never changes, and a block goes once nothing
# holds any value in it. Callers hold the buffer's lock.
cimport cython
from libc.stdint cimport int64_t, uint32_t

# All zeros is the empty value.
cdef struct Handle:
    uint32_t block, offset, size
    uint32_t reference  # the block with the bytes that it was compressed against, or 0

cdef struct Block:
    char* data  # NULL if this number is free
    int64_t size, used
    int64_t held  # bytes, once for each holder; in a reference, the holders


@cython.final
cdef class Heap:
    cdef Block* blocks
    cdef Py_ssize_t count
    cdef uint32_t current
    cdef list arrays, idle, free_numbers
    cdef object space
    cdef int64_t held_bytes, used_bytes
    cdef bint has_unheld

    # Return room for the next value, of which `commit` then keeps the start.
    cdef char* reserve(self, int64_t size) except NULL nogil
    cdef Handle commit(self, int64_t size, uint32_t reference) noexcept nogil
    # Return the number of a block with a copy of these bytes, which is held once.
    cdef uint32_t add_reference(self, const char* source, int64_t size) except 0
    cdef void drop_reference(self, uint32_t number) noexcept nogil
    # Count one holder more, or with -1 one fewer.
    cdef void hold(self, Handle handle, int change) noexcept nogil
    cdef void drop_all(self) noexcept
    # Free the blocks that nothing holds. Until then, their values can still be read.
    cdef int collect(self) except -1
    cdef int64_t unheld_bytes(self) noexcept

    cdef uint32_t enter(self, array) except 0
    cdef int open_block(self, int64_t size) except -1


cdef inline char* bytes_of(Heap heap, Handle handle) noexcept nogil:
    return heap.blocks[handle.block].data + handle.offset
