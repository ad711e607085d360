"""Every row is as likely as any other."""

from libc.stdint cimport int64_t, uint64_t

from rbcore._primitives.kernels cimport random_below
from rbcore._primitives.slotset cimport contains, size_of
from rbcore._samplers.base cimport Selector

from rbcore._samplers.base import Sampler


class Uniform(Sampler):
    """Draws every row with the same probability. Priorities are checked, but have no effect."""

    __slots__ = ()

    def _selector(self, capacity):
        return UniformSelector(capacity)


cdef class UniformSelector(Selector):
    cdef void draw(
        self, uint64_t* random, int64_t* slots, double* masses, Py_ssize_t count
    ) noexcept nogil:
        cdef int64_t slot, size = size_of(self.drawable), filled = self.ring.filled
        cdef Py_ssize_t index
        if size < filled // 8:
            for index in range(count):
                slots[index] = self.drawable.select(random_below(random, size))
            return
        # While holes are few, trying again is cheaper than finding the k-th row.
        for index in range(count):
            slot = random_below(random, filled)
            while size < filled and not contains(self.drawable, slot):
                slot = random_below(random, filled)
            slots[index] = slot
