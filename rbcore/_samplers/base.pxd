from libc.stdint cimport int64_t, uint64_t

from rbcore._primitives.slotset cimport SlotSet

cdef struct Ring:
    int64_t capacity
    int64_t filled  # the slots below this have been written
    int64_t head  # the slot of the next row


cdef class Selector:
    cdef SlotSet drawable
    cdef bint weighted, in_order, oldest_first
    cdef double priority_limit
    cdef int64_t cursor  # for samplers that go in order; each batch starts it at the ring's head

    cdef void admit(self, int64_t slot, int64_t count, const double* priorities) noexcept nogil
    cdef void prioritize(
        self, const int64_t* slots, const double* priorities, Py_ssize_t count
    ) noexcept nogil
    cdef double mass(self, int64_t slot) noexcept nogil
    cdef void withdraw(self, int64_t slot) noexcept nogil
    cdef void withdraw_many(self, const int64_t* slots, Py_ssize_t count) noexcept nogil
    cdef void restore(self, int64_t slot, double mass) noexcept nogil
    cdef void draw(
        self, const Ring* ring, uint64_t* random, int64_t* slots, double* masses, Py_ssize_t count
    ) noexcept nogil
    cdef dict arrays(self)
