"""Rows are drawn in proportion to a power of their priority."""

from libc.float cimport DBL_MAX, DBL_MIN
from libc.math cimport INFINITY, pow
from libc.stdint cimport int64_t, uint64_t

from rbcore._primitives.kernels cimport prefetch, random_unit
from rbcore._primitives.slotset cimport contains
from rbcore._samplers.base cimport Selector
from rbcore._samplers.sumtree cimport SumTree

from rbcore._samplers.base import Sampler

# Any number of these that a buffer can hold has a finite sum.
cdef double LARGEST_MASS = 1e298


class Prioritized(Sampler):
    """Draws a row in proportion to `priority ** alpha`, and never one whose priority is zero.

    A row that is added without a priority gets the largest that any row has had, or 1 at first.

    Args:
        alpha: how much priorities count. 0 draws alike all rows whose priority is above zero.

    Raises:
        ValueError: `alpha` is negative or not finite.
    """

    __slots__ = ("_alpha",)

    def __init__(self, alpha=0.6):
        if not 0 <= alpha < INFINITY:
            raise ValueError(f"alpha must be finite and not negative, not {alpha}.")
        self._alpha = float(alpha)

    @property
    def alpha(self):
        return self._alpha

    def __repr__(self):
        return f"Prioritized(alpha={self._alpha})"

    def _priorities(self, masses):
        return masses ** (1 / self._alpha) if self._alpha else masses

    def _selector(self, capacity):
        return PrioritizedSelector(capacity, self._alpha)


cdef class PrioritizedSelector(Selector):
    cdef SumTree tree
    cdef double alpha, last_priority, last_mass

    def __init__(self, int64_t capacity, double alpha):
        Selector.__init__(self, capacity)
        self.tree = SumTree(capacity)
        self.alpha = alpha
        self.keep_masses(self.tree.nodes)  # which begin with the leaves
        self.weighted, self.mass_limit = True, 2 * LARGEST_MASS
        if alpha > 0:
            self.priority_limit = min(pow(LARGEST_MASS, 1 / alpha), DBL_MAX)

    def total(self):
        return self.tree.levels[self.tree.top][0]

    cdef inline void set_leaf(self, int64_t slot, double priority) noexcept nogil:
        if priority != self.last_priority:
            self.last_priority = priority
            self.last_mass = max(pow(priority, self.alpha), DBL_MIN) if priority > 0 else 0
        self.masses[slot] = self.last_mass
        if priority == 0:
            self.drawable.discard(slot)
        elif not contains(self.drawable, slot):
            self.drawable.add(slot, 1)

    cdef void admit(self, int64_t slot, int64_t count, const double* priorities) noexcept nogil:
        cdef int64_t index
        for index in range(count):
            self.set_leaf(slot + index, priorities[index])
        self.tree.sum_range(slot, count)

    cdef void prioritize(
        self, const int64_t* slots, const double* priorities, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t index
        for index in range(count):
            self.set_leaf(slots[index], priorities[index])
        self.tree.sum_slots(slots, count)

    cdef void withdraw(self, int64_t slot) noexcept nogil:
        self.drawable.discard(slot)
        self.masses[slot] = 0
        self.tree.sum_range(slot, 1)

    cdef void withdraw_many(self, const int64_t* slots, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t index
        for index in range(count):  # so that the cache misses overlap
            prefetch(self.masses + slots[index])
        for index in range(count):
            self.set_leaf(slots[index], 0)
        self.tree.sum_slots(slots, count)

    cdef void restore(self, int64_t slot, double mass) noexcept nogil:
        if mass > 0:
            self.drawable.add(slot, 1)
            self.masses[slot] = mass
            self.tree.sum_range(slot, 1)

    cdef void draw(
        self, uint64_t* random, int64_t* slots, double* masses, Py_ssize_t count
    ) noexcept nogil:
        cdef double total = self.tree.levels[self.tree.top][0]
        cdef Py_ssize_t index
        for index in range(count):
            masses[index] = random_unit(random) * total
        self.tree.descend(masses, slots, count)
        for index in range(count):
            masses[index] = self.masses[slots[index]]
