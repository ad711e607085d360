"""The newest rows come first."""

from libc.stdint cimport int64_t, uint64_t

from rbcore._samplers.base cimport Ring, Selector

from rbcore._samplers.base import Sampler


class Lifo(Sampler):
    """Draws the newest rows, the latest first. With `max_uses=1` the buffer is a stack.

    With replacement, a batch that reaches the oldest row goes round again from the newest.
    Priorities are checked, but have no effect.
    """

    __slots__ = ()

    def __repr__(self):
        return "Lifo()"

    def _selector(self, capacity):
        return LifoSelector(capacity)


cdef class LifoSelector(Selector):
    cdef void draw(
        self, const Ring* ring, uint64_t* random, int64_t* slots, double* masses, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t index
        for index in range(count):
            self.cursor = self.drawable.last_before(self.cursor)
            slots[index] = self.cursor
