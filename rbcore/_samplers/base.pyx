"""What all samplers share. base.pxd explains each field and call.

A `Sampler` is a setting, which buffers may share. Each buffer builds its own `Selector` from it.
Drawing without replacement and use counts are built on top of that, once, in the ledger.
"""

cimport numpy as cnp
from libc.float cimport DBL_MAX

from rbcore._primitives.slotset cimport size_of

import numpy as np

from rbcore._errors import require

cnp.import_array()


class Sampler:
    """How a buffer chooses the rows of a batch."""

    __slots__ = ()

    def __repr__(self):
        return f"{type(self).__name__}()"

    def _priorities(self, masses):
        """Return the priorities that its selector keeps as these masses."""
        return masses

    def _selector(self, capacity):
        raise TypeError("pass one of rbcore's samplers, such as rbcore.Uniform().")


cdef class Selector:
    def __init__(self, int64_t capacity):
        self.drawable = SlotSet(capacity)
        self.arrays = [self.drawable.bit_array, self.drawable.count_array]
        self.priority_limit = self.mass_limit = DBL_MAX

    def total(self):
        """Return the sum that a row's chance is a share of."""
        return float(size_of(self.drawable))

    cdef int keep_masses(self, cnp.ndarray array) except -1:
        self.mass_array, self.masses = array, <double*>cnp.PyArray_DATA(array)
        self.arrays.append(array)
        return 0

    cdef void admit(self, int64_t slot, int64_t count, const double* priorities) noexcept nogil:
        self.drawable.add(slot, count)

    cdef void prioritize(
        self, const int64_t* slots, const double* priorities, Py_ssize_t count
    ) noexcept nogil:
        pass

    cdef void withdraw(self, int64_t slot) noexcept nogil:
        self.drawable.discard(slot)

    cdef void withdraw_many(self, const int64_t* slots, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t index
        for index in range(count):
            self.withdraw(slots[index])

    cdef void restore(self, int64_t slot, double mass) noexcept nogil:
        self.drawable.add(slot, 1)

    cdef void begin(self) noexcept nogil:
        self.cursor = self.ring.head

    cdef void draw(
        self, uint64_t* random, int64_t* slots, double* masses, Py_ssize_t count
    ) noexcept nogil:
        pass

    cdef Py_ssize_t saved_row_bytes(self) noexcept:
        return sizeof(double) if self.masses else 0

    cdef int load(self, sections, cnp.ndarray is_open) except -1:
        cdef cnp.ndarray saved = np.zeros(len(is_open) if self.masses else 0)
        cdef const double* masses = <double*>cnp.PyArray_DATA(saved)
        cdef int64_t slot
        if self.masses:
            sections.read_slots(saved)
            in_range = saved.min(initial=0) >= 0 and saved.max(initial=0) <= self.mass_limit
            require(in_range, "a priority is negative, NaN or too large")
        for slot in range(len(is_open)):
            if cnp.PyArray_BYTES(is_open)[slot]:
                self.restore(slot, masses[slot] if self.masses else 1)
        return 0

    cdef int clear(self) except -1:
        for array in self.arrays:
            array.fill(0)
        return 0
