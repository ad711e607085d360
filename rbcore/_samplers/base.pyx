"""What a sampler has to provide.

A `Sampler` is a setting, which buffers may share. Each buffer builds its own `Selector` from it.
Drawing without replacement, use counts and weights are built on top of that, once, in the ledger.
"""

from libc.float cimport DBL_MAX


class Sampler:
    """How a buffer chooses the rows of a batch."""

    __slots__ = ()

    def __repr__(self):
        return f"{type(self).__name__}()"

    def _selector(self, capacity):
        raise TypeError("pass one of rbcore's samplers, such as rbcore.Uniform().")


cdef class Selector:
    """Knows which slots can be drawn. Only `draw` has to be overridden."""

    def __init__(self, int64_t capacity):
        self.drawable = SlotSet(capacity)
        self.priority_limit = DBL_MAX

    cdef void admit(self, int64_t slot, int64_t count, const double* priorities) noexcept nogil:
        """Take new rows in place of what these slots held. Priorities come only if `weighted`."""
        self.drawable.add(slot, count)

    cdef void prioritize(
        self, const int64_t* slots, const double* priorities, Py_ssize_t count
    ) noexcept nogil:
        pass

    cdef double mass(self, int64_t slot) noexcept nogil:
        return 1

    cdef void withdraw(self, int64_t slot) noexcept nogil:
        self.drawable.discard(slot)

    cdef void withdraw_many(self, const int64_t* slots, Py_ssize_t count) noexcept nogil:
        """As `withdraw`, but cache misses overlap. The slots need not be drawable."""
        cdef Py_ssize_t index
        for index in range(count):
            self.drawable.discard(slots[index])

    cdef void restore(self, int64_t slot, double mass) noexcept nogil:
        """Make a slot drawable, with a mass that `draw` or `mass` gave."""
        self.drawable.add(slot, 1)

    cdef void draw(
        self, const Ring* ring, uint64_t* random, int64_t* slots, double* masses, Py_ssize_t count
    ) noexcept nogil:
        """Choose slots with replacement, and give their masses if `weighted`. Some can be drawn."""
        pass

    cdef dict arrays(self):
        """Return the whole state. All zeros must mean empty."""
        return {"drawable": self.drawable.bit_array, "drawable_counts": self.drawable.count_array}
