"""The oldest rows come first."""

from libc.stdint cimport int64_t, uint64_t

from rbcore._samplers.base cimport Ring, Selector

from rbcore._samplers.base import Sampler


class Fifo(Sampler):
    """Draws the oldest rows, in the order added. With `max_uses=1` the buffer is a queue.

    With replacement, a batch that reaches the newest row goes round again from the oldest.
    Priorities are checked, but have no effect.
    """

    __slots__ = ()

    def __repr__(self):
        return "Fifo()"

    def _selector(self, capacity):
        return FifoSelector(capacity)


cdef class FifoSelector(Selector):
    cdef void draw(
        self, const Ring* ring, uint64_t* random, int64_t* slots, double* masses, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t index
        for index in range(count):
            slots[index] = self.drawable.first_from(self.cursor)
            self.cursor = 0 if slots[index] + 1 == ring.capacity else slots[index] + 1
