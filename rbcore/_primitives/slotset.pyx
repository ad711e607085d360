"""A set of slots that finds its k-th member in logarithmic time."""

cimport cython
cimport numpy as cnp

from rbcore._primitives.kernels cimport count_bits, lowest_bit

import numpy as np

from rbcore._primitives.memory import allocate

cnp.import_array()


@cython.final
cdef class SlotSet:
    """A bitmap, under a tree of counts."""

    def __init__(self, int64_t capacity):
        cdef int64_t words = (capacity + 63) // 64, nodes = words, start = 0
        sizes = []
        while nodes > 1 or not sizes:
            nodes = (nodes + 15) // 16
            sizes.append(nodes)
        self.bit_array = allocate((words,), np.uint64)
        self.count_array = allocate((sum(sizes),), np.int32)
        self.words = <uint64_t*>cnp.PyArray_DATA(self.bit_array)
        for nodes in sizes:
            self.counts[self.levels] = <int32_t*>cnp.PyArray_DATA(self.count_array) + start
            self.levels += 1
            start += nodes

    cdef void change(self, int64_t word, uint64_t bits) noexcept nogil:
        cdef int level, difference
        if bits == self.words[word]:
            return
        difference = count_bits(bits) - count_bits(self.words[word])
        self.words[word] = bits
        for level in range(self.levels):
            word >>= 4
            self.counts[level][word] += difference

    cdef void add(self, int64_t slot, int64_t count) noexcept nogil:
        """Add `count` slots in a row."""
        cdef int64_t run
        cdef uint64_t ones = ~<uint64_t>0
        while count:
            run = min(count, 64 - (slot & 63))
            self.change(slot >> 6, self.words[slot >> 6] | (ones >> (64 - run) << (slot & 63)))
            slot += run
            count -= run

    cdef void discard(self, int64_t slot) noexcept nogil:
        self.change(slot >> 6, self.words[slot >> 6] & ~(<uint64_t>1 << (slot & 63)))

    cdef int64_t select(self, int64_t rank) noexcept nogil:
        """Return the member that has `rank` smaller ones."""
        cdef int64_t node = 0
        cdef uint64_t bits
        cdef int level
        for level in range(self.levels - 1, -1, -1):
            while rank >= self.counts[level][node]:
                rank -= self.counts[level][node]
                node += 1
            node <<= 4
        while rank >= count_bits(self.words[node]):
            rank -= count_bits(self.words[node])
            node += 1
        bits = self.words[node]
        while rank:
            bits &= bits - 1
            rank -= 1
        return (node << 6) + lowest_bit(bits)

    cdef int64_t rank(self, int64_t slot) noexcept nogil:
        """Return how many members are smaller than the slot."""
        cdef int64_t other, node = slot >> 6
        cdef int64_t smaller = count_bits(self.words[node] & ((<uint64_t>1 << (slot & 63)) - 1))
        cdef int level
        for other in range(node & ~15, node):
            smaller += count_bits(self.words[other])
        for level in range(self.levels):
            node >>= 4
            for other in range(node & ~15, node):
                smaller += self.counts[level][other]
        return smaller

    cdef int64_t first_from(self, int64_t slot) noexcept nogil:
        """Return the first member from this slot on, going round. There must be one."""
        return slot if contains(self, slot) else self.select(self.rank(slot) % size_of(self))

    cdef int64_t last_before(self, int64_t slot) noexcept nogil:
        """Return the last member before this slot, going round. There must be one."""
        if slot and contains(self, slot - 1):
            return slot - 1
        return self.select((self.rank(slot) or size_of(self)) - 1)
