"""Rows are drawn in order, from the oldest or from the newest."""

from libc.stdint cimport int64_t, uint64_t

from rbcore._samplers.base cimport Selector

from rbcore._samplers.base import Sampler


class Fifo(Sampler):
    """Draws the oldest rows, in the order added. With `max_uses=1` the buffer is a queue.

    With replacement, a batch that reaches the newest row goes round again from the oldest.
    Priorities are checked, but have no effect.
    """

    __slots__ = ()

    def _selector(self, capacity):
        return OrderedSelector(capacity, newest_first=False)


class Lifo(Sampler):
    """Like `Fifo`, but the newest rows come first. With `max_uses=1` the buffer is a stack."""

    __slots__ = ()

    def _selector(self, capacity):
        return OrderedSelector(capacity, newest_first=True)


cdef class OrderedSelector(Selector):
    def __init__(self, int64_t capacity, bint newest_first):
        Selector.__init__(self, capacity)
        self.in_order = True
        self.oldest_first = not newest_first

    cdef void draw(
        self, uint64_t* random, int64_t* slots, double* masses, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t index
        if not self.oldest_first:
            for index in range(count):
                self.cursor = self.drawable.last_before(self.cursor)
                slots[index] = self.cursor
            return
        for index in range(count):
            slots[index] = self.drawable.first_from(self.cursor)
            self.cursor = 0 if slots[index] + 1 == self.ring.capacity else slots[index] + 1
