"""The memory of variable and compressed values. heap.pxd explains each call."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.string cimport memcpy

import numpy as np

cnp.import_array()

cdef enum:
    LEAST_BLOCK = 65536
    MOST_BLOCK = 67108864
    HUGE_PAGE = 2097152
    MOST_IDLE = 2
    # A few blocks are always partly empty, so each is at most this share of the whole.
    BLOCKS = 128


@cython.final
cdef class Heap:
    def __init__(self, space):
        self.space, self.arrays, self.idle, self.free_numbers = space, [], [], []
        self.blocks = <Block*>PyMem_Realloc(NULL, sizeof(Block))
        if self.blocks == NULL:
            raise MemoryError
        self.blocks[0], self.count = Block(NULL, 0, 0, 0), 1
        self.arrays.append(None)

    def __dealloc__(self):
        PyMem_Free(self.blocks)

    cdef char* reserve(self, int64_t size) except NULL nogil:
        if not self.current or self.blocks[self.current].used + size > self.blocks[self.current].size:
            with gil:
                self.open_block(size)
        return self.blocks[self.current].data + self.blocks[self.current].used

    cdef Handle commit(self, int64_t size, uint32_t reference) noexcept nogil:
        cdef Block* block = &self.blocks[self.current]
        block.used += size
        self.used_bytes += size
        return Handle(self.current, block.used - size, size, reference)

    cdef int open_block(self, int64_t size) except -1:
        cdef int64_t wanted = LEAST_BLOCK
        cdef int64_t least = max(8 * size, min(32 * size, 1048576), self.held_bytes // (2 * BLOCKS))
        if self.held_bytes >= 16 * HUGE_PAGE:  # Random reads then miss the TLB far less.
            least = max(least, <int64_t>HUGE_PAGE)
        while wanted < min(least, <int64_t>MOST_BLOCK):
            wanted *= 2
        # Large values would leave much of a shared block unused.
        wanted = size if 8 * size > wanted else wanted
        for index, array in enumerate(self.idle):
            if wanted <= len(array) <= 2 * wanted:
                del self.idle[index]
                break
        else:
            array = self.space.allocate((wanted,))
        self.current, self.has_unheld = self.enter(array), True
        return 0

    cdef uint32_t enter(self, array) except 0:
        cdef Block* blocks
        if not self.free_numbers:
            blocks = <Block*>PyMem_Realloc(self.blocks, (self.count + 1) * sizeof(Block))
            if blocks == NULL:
                raise MemoryError
            self.blocks = blocks
            self.blocks[self.count].data = NULL
            self.arrays.append(None)
            self.count += 1
            self.free_numbers.append(self.count - 1)
        cdef uint32_t number = self.free_numbers.pop()
        self.arrays[number] = array
        self.blocks[number] = Block(cnp.PyArray_BYTES(<cnp.ndarray>array), len(array), 0, 0)
        return number

    cdef uint32_t add_reference(self, const char* source, int64_t size) except 0:
        cdef uint32_t number = self.enter(np.empty(size, np.uint8))
        memcpy(self.blocks[number].data, source, size)
        self.blocks[number].held = 1
        return number

    cdef void drop_reference(self, uint32_t number) noexcept nogil:
        if number:
            self.blocks[number].held -= 1
            self.has_unheld |= not self.blocks[number].held

    cdef void hold(self, Handle handle, int change) noexcept nogil:
        if not handle.block:
            return
        self.held_bytes += change * <int64_t>handle.size
        self.blocks[handle.block].held += change * <int64_t>handle.size
        self.has_unheld |= not self.blocks[handle.block].held
        if change < 0:
            self.drop_reference(handle.reference)
        elif handle.reference:
            self.blocks[handle.reference].held += 1

    cdef void drop_all(self) noexcept:
        cdef Py_ssize_t number
        for number in range(self.count):
            self.blocks[number].held = 0
        self.held_bytes, self.has_unheld = 0, True

    cdef int collect(self) except -1:
        cdef Py_ssize_t number
        cdef Block* block
        for number in range(1, self.count if self.has_unheld else 0):
            block = &self.blocks[number]
            if block.held or block.data == NULL:
                continue
            self.used_bytes -= block.used
            if number == self.current:
                block.used = 0
                continue
            if block.used:  # Fresh pages cost more than the copy that fills them.
                self.idle = [self.arrays[number], *self.idle[: MOST_IDLE - 1]]
            self.arrays[number], block.data = None, NULL
            self.free_numbers.append(number)
        self.has_unheld = False
        return 0

    cdef int64_t unheld_bytes(self) noexcept:
        return max(self.used_bytes - self.held_bytes, 0)
