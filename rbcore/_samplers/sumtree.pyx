"""The sum tree behind prioritized sampling."""

cimport cython
cimport numpy as cnp

from rbcore._primitives.kernels cimport prefetch

import numpy as np

from aionet._internal import check_count
from rbcore._primitives.memory import allocate
from rbcore._rows.casting import as_integers

cnp.import_array()


@cython.final
cdef class SumTree:
    """Masses, under sums of eight: a node's children fill one cache line.

    Batches move a level at a time, so that their cache misses overlap. Compiled callers write
    `levels[0]`, and then call `sum_range` or `sum_slots`.
    """

    def __init__(self, capacity):
        cdef int64_t start = 0, size
        size = self.capacity = check_count("capacity", capacity, most=2**31 - 1)
        sizes = []
        while size > 1 or not sizes:
            size = (size + 7) // 8
            sizes.append(8 * size)
        self.top = len(sizes)
        self.nodes = allocate((sum(sizes) + 1,), np.float64)
        for level, size in enumerate([*sizes, 1]):
            self.levels[<int>level] = <double*>cnp.PyArray_DATA(self.nodes) + start
            start += size

    @property
    def total(self):
        return self.levels[self.top][0]

    @property
    def masses(self):
        """A read-only view of the leaves."""
        leaves = self.nodes[: self.capacity]
        leaves.flags.writeable = False
        return leaves

    def set(self, slots, masses):
        """Give each slot its mass."""
        cdef cnp.ndarray where = as_integers("slots", slots).reshape(-1)
        values = np.asarray(masses, np.float64)
        if ((where < 0) | (where >= self.capacity)).any():
            raise IndexError(f"slots must be from 0 to {self.capacity - 1}.")
        if not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError("masses must be finite and not negative.")
        self.nodes[where] = values
        self.sum_slots(<int64_t*>cnp.PyArray_DATA(where), len(where))

    def find(self, targets):
        """Return the slot in which the running sum passes each target, never one without mass."""
        cdef cnp.ndarray left = np.array(targets, np.float64).reshape(-1)
        cdef cnp.ndarray slots = np.empty(len(left), np.int64)
        if not (self.total > 0 and (left >= 0).all()):
            raise ValueError("the tree must have some mass, and targets must not be negative.")
        self.descend(<double*>cnp.PyArray_DATA(left), <int64_t*>cnp.PyArray_DATA(slots), len(left))
        return slots

    cdef void sum_range(self, int64_t slot, int64_t count) noexcept nogil:
        cdef int64_t node, last = slot + count - 1
        cdef int level
        for level in range(self.top):
            slot >>= 3
            last >>= 3
            for node in range(slot, last + 1):
                self.levels[level + 1][node] = sum_of_eight(self.levels[level] + 8 * node)

    cdef void sum_slots(self, const int64_t* slots, Py_ssize_t count) noexcept nogil:
        cdef int64_t node, parents
        cdef Py_ssize_t index
        cdef int level
        for level in range(self.top):
            parents = (self.levels[level + 1] - self.levels[level]) >> 3
            for index in range(min(count, parents)):
                node = index if parents <= count else slots[index] >> (3 * level + 3)
                self.levels[level + 1][node] = sum_of_eight(self.levels[level] + 8 * node)

    cdef void descend(self, double* targets, int64_t* slots, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t index
        cdef int level
        cdef const double* nodes
        for index in range(count):
            slots[index] = 0
        for level in range(self.top - 1, -1, -1):
            nodes = self.levels[level]
            for index in range(count):
                slots[index] = 8 * slots[index] + choose(nodes + 8 * slots[index], &targets[index])
                if level:
                    prefetch(self.levels[level - 1] + 8 * slots[index])


cdef inline double sum_of_eight(const double* m) noexcept nogil:
    # Recompute parents from their children: adding differences would pile up rounding errors.
    return ((m[0] + m[1]) + (m[2] + m[3])) + ((m[4] + m[5]) + (m[6] + m[7]))


cdef inline int choose(const double* masses, double* target) noexcept nogil:
    """Return the child that holds the target, and make the target relative to it."""
    cdef double before[9]
    cdef int index, child = 0
    before[0] = 0
    for index in range(8):
        before[index + 1] = before[index] + masses[index]
        child += before[index + 1] <= target[0]
    if child == 8:
        # Rounding carried the target past the end.
        child = 7
        while child and masses[child] == 0:
            child -= 1
    target[0] -= before[child]
    return child
