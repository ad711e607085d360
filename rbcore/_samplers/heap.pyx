"""Rows are drawn in the order of their priorities."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint64_t

from rbcore._primitives.slotset cimport contains
from rbcore._samplers.base cimport Selector, place_of

import numpy as np

from rbcore._primitives.memory import allocate
from rbcore._samplers.base import Sampler

cnp.import_array()

cdef enum:
    END = -1


class MaxHeap(Sampler):
    """Draws the rows of highest priority, in that order, and the older of two equal ones first.

    Like `Fifo`, it starts each batch afresh, goes round if it must, and advances only with
    `max_uses`. Zero is an ordinary priority, and weights are 1. A row that is added without a
    priority gets the largest that any row has had, or 1 at first.
    """

    __slots__ = ()

    def _selector(self, capacity):
        return HeapSelector(capacity, highest_first=True)


class MinHeap(Sampler):
    """Like `MaxHeap`, but the rows of lowest priority come first."""

    __slots__ = ()

    def _selector(self, capacity):
        return HeapSelector(capacity, highest_first=False)


@cython.final
cdef class HeapSelector(Selector):
    """A knockout tree over the slots, in which each node holds the best row below it.

    A row that the batch has passed ranks behind all others, until the batch goes round or the next
    begins. Ties need no stamp: as the head moves, the rows that stay keep their order of age.
    """

    cdef bint highest_first
    cdef int64_t leaves
    cdef int32_t* winners  # a slot plus 1, or 0 for none; node 1 is the root
    cdef int32_t* passed  # a list through the passed slots: the next plus 1, END, or 0 if not in it
    cdef int32_t first_passed
    cdef double cursor_mass

    def __init__(self, int64_t capacity, bint highest_first):
        Selector.__init__(self, capacity)
        self.in_order, self.highest_first = True, highest_first
        self.leaves = 1
        while self.leaves < capacity:
            self.leaves *= 2
        winners, passed = allocate((2 * self.leaves,), np.int32), allocate((capacity,), np.int32)
        self.winners = <int32_t*>cnp.PyArray_DATA(winners)
        self.passed = <int32_t*>cnp.PyArray_DATA(passed)
        self.first_passed = END
        self.arrays += [winners, passed]
        self.keep_masses(allocate((capacity,), np.float64))

    cdef int clear(self) except -1:
        self.first_passed = END
        return Selector.clear(self)

    cdef inline bint comes_before(self, int64_t slot, int64_t other, double mass) noexcept nogil:
        """Compare a row with another, which has this mass."""
        if self.masses[slot] != mass:
            return (self.masses[slot] > mass) == self.highest_first
        return place_of(self.ring, slot) < place_of(self.ring, other)

    cdef inline int32_t better(self, int32_t left, int32_t right) noexcept nogil:
        if not left or not right:
            return left or right
        if (self.passed[left - 1] != 0) != (self.passed[right - 1] != 0):
            return right if self.passed[left - 1] else left
        return left if self.comes_before(left - 1, right - 1, self.masses[right - 1]) else right

    cdef void replay(self, int64_t slot, int64_t count) noexcept nogil:
        """Decide again at every node above `count` slots in a row."""
        cdef int64_t node, first = self.leaves + slot, last = first + count - 1
        for node in range(slot, slot + count):
            self.winners[self.leaves + node] = node + 1 if contains(self.drawable, node) else 0
        while first > 1:
            first, last = first >> 1, last >> 1
            for node in range(first, last + 1):
                self.winners[node] = self.better(self.winners[2 * node], self.winners[2 * node + 1])

    cdef void admit(self, int64_t slot, int64_t count, const double* priorities) noexcept nogil:
        cdef int64_t index
        for index in range(count):
            self.masses[slot + index] = priorities[index]
        self.drawable.add(slot, count)
        self.replay(slot, count)

    cdef void prioritize(
        self, const int64_t* slots, const double* priorities, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t index
        for index in range(count):
            self.admit(slots[index], 1, priorities + index)

    cdef void withdraw(self, int64_t slot) noexcept nogil:
        self.masses[slot] = 0
        self.drawable.discard(slot)
        self.replay(slot, 1)

    cdef void restore(self, int64_t slot, double mass) noexcept nogil:
        self.masses[slot] = mass
        # A row that turns up behind the batch waits for the next round, as it would with `Fifo`.
        if self.first_passed != END and self.comes_before(slot, self.cursor, self.cursor_mass):
            self.pass_over(slot)
        self.admit(slot, 1, &mass)

    cdef inline void pass_over(self, int64_t slot) noexcept nogil:
        if not self.passed[slot]:
            self.passed[slot] = self.first_passed
            self.first_passed = <int32_t>slot + 1

    cdef void begin(self) noexcept nogil:
        cdef int64_t slot
        while self.first_passed != END:
            slot = self.first_passed - 1
            self.first_passed = self.passed[slot]
            self.passed[slot] = 0
            if contains(self.drawable, slot):
                self.replay(slot, 1)

    cdef void draw(
        self, uint64_t* random, int64_t* slots, double* masses, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t index
        for index in range(count):
            if self.passed[self.winners[1] - 1]:
                self.begin()
            slots[index] = self.cursor = self.winners[1] - 1
            masses[index] = self.cursor_mass = self.masses[self.cursor]
            self.pass_over(self.cursor)
            self.replay(self.cursor, 1)
