# The contract of a sampler. A new one overrides `draw`, and if it keeps priorities, also `admit`,
# `prioritize`, `withdraw` and `restore`. Callers hold the buffer's lock.
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from rbcore._primitives.slotset cimport SlotSet

# Rows take the slots of a ring in turn, so the oldest is the first from `head` on.
cdef struct Ring:
    int64_t capacity
    int64_t filled  # the slots below this have been written
    int64_t head  # the slot of the next row


# Chooses among slots. A buffer has one for its rows, and one for each length of window.
cdef class Selector:
    cdef const Ring* ring  # the buffer's, set after `__init__`
    cdef SlotSet drawable  # the slots that `draw` may give
    cdef list arrays  # the whole state, in which all zeros must mean empty

    cdef bint in_order  # it uses no chance, and gives every slot before it gives one again
    cdef bint oldest_first  # that order is the one in which rows were added, as a queue needs
    cdef int64_t cursor  # how far a batch in order has come

    # A mass is what a selector keeps of a row's priority. It is 0 in a slot that is not drawable.
    cdef cnp.ndarray mass_array  # None if priorities are ignored
    cdef double* masses  # that array's values, or NULL
    cdef bint weighted  # draws are in proportion to mass, so batches have importance weights
    cdef double priority_limit  # a buffer refuses larger priorities,
    cdef double mass_limit  # and a snapshot with larger masses

    # Call this from `__init__` to be given priorities, and to have the masses saved.
    cdef int keep_masses(self, cnp.ndarray array) except -1

    # New rows have replaced whatever `count` slots in a row held. The head is already past them.
    cdef void admit(self, int64_t slot, int64_t count, const double* priorities) noexcept nogil
    # Held rows have new priorities.
    cdef void prioritize(
        self, const int64_t* slots, const double* priorities, Py_ssize_t count
    ) noexcept nogil
    # Stop giving a slot, whether it was drawable or not. `withdraw_many` is only there for speed.
    cdef void withdraw(self, int64_t slot) noexcept nogil
    cdef void withdraw_many(self, const int64_t* slots, Py_ssize_t count) noexcept nogil
    # Give a slot again, which had this mass.
    cdef void restore(self, int64_t slot, double mass) noexcept nogil

    # A batch is `begin`, and then any number of `draw`s. Slots may come and go between those.
    cdef void begin(self) noexcept nogil
    # Choose slots with replacement, and give any masses. At least one slot is drawable.
    cdef void draw(
        self, uint64_t* random, int64_t* slots, double* masses, Py_ssize_t count
    ) noexcept nogil

    # Its part of a snapshot: the bytes for each row, and checking and reading them into an empty
    # selector. `is_open` says which slots hold rows that could be drawn. The ledger writes the
    # masses, so a call may change only those of the slots that it names.
    cdef Py_ssize_t saved_row_bytes(self) noexcept
    cdef int load(self, sections, cnp.ndarray is_open) except -1
    cdef int clear(self) except -1


cdef inline int64_t place_of(const Ring* ring, int64_t slot) noexcept nogil:
    """Return a number that is larger for newer rows."""
    return slot + (ring.capacity if slot < ring.head else 0)
