from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from rbcore._samplers.base cimport Ring, Selector

cdef enum:
    GONE = 0
    OPEN = 1
    HIDDEN = 2  # held, but it cannot be put together any more


cdef class Ledger:
    cdef Ring ring
    cdef Selector selector
    cdef int64_t next_id, held, stale_updates
    cdef int32_t max_uses  # 0 for no limit
    cdef double top_priority  # 0 until a row has had a positive one
    cdef dict own_arrays
    cdef uint8_t* status
    cdef int32_t* uses
    cdef uint64_t* random

    cdef void append(self, int64_t count, const double* priorities) noexcept nogil
    cdef void admit_weighted(self, int64_t count, const double* priorities) noexcept nogil
    cdef void hide(self, int64_t slot) noexcept nogil
    cdef void remove(self, int64_t slot) noexcept nogil
    cdef Py_ssize_t delete(self, int64_t* ids, Py_ssize_t count) noexcept nogil
    cdef int64_t slot_of(self, int64_t row_id) noexcept nogil
    cdef int64_t slot_to_change(self, int64_t row_id) noexcept nogil
    cdef void to_ids(self, int64_t* slots, Py_ssize_t count) noexcept nogil
    cdef Py_ssize_t prioritize(
        self, int64_t* ids, double* priorities, Py_ssize_t count
    ) noexcept nogil
    cdef bint can_draw(self, int64_t count, bint replace) noexcept nogil
    cdef void draw(
        self, int64_t* slots, double* masses, Py_ssize_t count, bint replace, bint spend
    ) noexcept nogil
    cdef void use(self, const int64_t* slots, Py_ssize_t count) noexcept nogil
    cdef int clear(self) except -1
    cdef dict state(self)
    cdef int restore(self, state) except -1


cdef inline bint is_present(Ledger ledger, int64_t slot) noexcept nogil:
    """Whether a row is held, and a draw that is under way has not used it up."""
    return ledger.status[slot] == OPEN and (
        not ledger.max_uses or ledger.uses[slot] < ledger.max_uses
    )


cdef inline int64_t place_of(Ledger ledger, int64_t slot) noexcept nogil:
    """Return a number that is larger for newer rows."""
    return slot + (ledger.ring.capacity if slot < ledger.ring.head else 0)


cdef inline int64_t slot_from_head(Ledger ledger, int64_t back) noexcept nogil:
    return ledger.ring.head - back + (ledger.ring.capacity if back > ledger.ring.head else 0)
