"""An array as it once was, for one reader that goes through it while it changes."""

cimport cython
cimport numpy as cnp
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

import math

import numpy as np

from rbcore._primitives.memory import allocate

cnp.import_array()

cdef enum:
    BLOCK_BYTES = 2048  # small, since priorities and uses change all over the ring
    MALLOC_BYTES = 16


@cython.final
@cython.no_gc_clear
cdef class Shadow:
    """Copies a block of entries before its first change, and frees it once the reader has passed.

    The reader's positions go round the first `count` entries, from `first`. Calls must take turns.
    """

    def __init__(self, cnp.ndarray array not None, int64_t count, int64_t first):
        self.array, self.data = array, cnp.PyArray_BYTES(array)
        self.count, self.first = count, first
        self.width = array.dtype.itemsize * math.prod(np.shape(array)[1:])
        while max(self.width, 1) << (self.shift + 1) <= BLOCK_BYTES:
            self.shift += 1
        self.block_bytes = (self.width << self.shift) + MALLOC_BYTES
        self.uncopied = (count + (1 << self.shift) - 1) >> self.shift
        self.table = allocate((self.uncopied,), np.uintp, sparse=True)
        self.blocks = <char**>cnp.PyArray_DATA(self.table)

    def __dealloc__(self):
        cdef int64_t block = 0
        while self.copied:
            self.copied -= self.blocks[block] != NULL
            free(self.blocks[block])
            block += 1

    cdef void keep(self, int64_t index, int64_t count) noexcept nogil:
        cdef int64_t block, start, size, stop = min(index + count, self.count)
        if index >= stop or not self.uncopied or self.has_failed:
            return
        for block in range(index >> self.shift, ((stop - 1) >> self.shift) + 1):
            if self.blocks[block] or self.last_position(block) < self.passed:
                continue
            start = block << self.shift
            size = min(<int64_t>1 << self.shift, self.count - start) * self.width
            self.blocks[block] = <char*>malloc(max(size, 1))
            if not self.blocks[block]:
                self.has_failed = True  # the reader fails, and not the change
                return
            memcpy(self.blocks[block], self.data + start * self.width, size)
            self.copied += 1
            self.uncopied -= 1

    def read(self, int64_t start, int64_t stop):
        """Return a copy of the entries at these positions."""
        cdef int64_t index, run, size = <int64_t>1 << self.shift
        if not self.passed <= start <= stop <= self.count:
            raise IndexError(f"positions {start} to {stop} are not among those left.")
        cdef cnp.ndarray entries = self.room(stop - start)
        cdef char* target = cnp.PyArray_BYTES(entries)
        while start < stop:
            index = self.index_at(start)
            run = min(stop - start, self.count - index, size - (index & (size - 1)))
            memcpy(target, self.source(index), run * self.width)
            target += run * self.width
            start += run
        return entries

    def take(self, indexes):
        """Return a copy of the entries at these indexes, if none has been released."""
        cdef cnp.ndarray chosen = np.ascontiguousarray(indexes, np.int64)
        cdef cnp.ndarray entries = self.room(len(chosen))
        cdef int64_t row, index
        for row in range(len(chosen)):
            index = (<int64_t*>cnp.PyArray_DATA(chosen))[row]
            if self.passed or not 0 <= index < self.count:
                raise IndexError(f"entry {index} is not among those left.")
            memcpy(cnp.PyArray_BYTES(entries) + row * self.width, self.source(index), self.width)
        return entries

    def release(self, int64_t stop):
        """Keep nothing more for the positions before `stop`."""
        cdef int64_t index, block, size = <int64_t>1 << self.shift, position = self.passed
        stop = min(stop, self.count)
        while position < stop:
            index = self.index_at(position)
            block = index >> self.shift
            position += min(self.count - index, size - (index & (size - 1)))
            # The block in which the positions start and end is met twice, and freed only then.
            if self.last_position(block) >= min(position, stop):
                continue
            if self.blocks[block]:
                free(self.blocks[block])
                self.blocks[block] = NULL
                self.copied -= 1
            else:
                self.uncopied -= 1
        self.passed = max(self.passed, stop)

    cdef int64_t index_at(self, int64_t position) noexcept nogil:
        position += self.first
        return position - self.count if position >= self.count else position

    cdef int64_t last_position(self, int64_t block) noexcept nogil:
        cdef int64_t last = min((block + 1) << self.shift, self.count) - 1
        if block << self.shift < self.first <= last:
            return self.count - 1
        return last - self.first + (self.count if last < self.first else 0)

    cdef const char* source(self, int64_t index) noexcept nogil:
        cdef int64_t block = index >> self.shift
        if self.blocks[block]:
            return self.blocks[block] + (index - (block << self.shift)) * self.width
        return self.data + index * self.width

    cdef cnp.ndarray room(self, int64_t count):
        if self.has_failed:
            raise MemoryError("there was no memory for the rows that changed during the snapshot.")
        return np.empty((count, *np.shape(self.array)[1:]), self.array.dtype)
