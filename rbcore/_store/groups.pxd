cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint64_t

from rbcore._primitives.keymap cimport KeyMap
from rbcore._samplers.base cimport Selector
from rbcore._store.ledger cimport Ledger
from rbcore._store.storage cimport BufferStorage

cdef enum:
    BLOCK = 256  # rows that are handled together
    NONE = -1
    WHOLE = 0  # in place of a window's length: the whole group

cdef struct Member:
    int32_t older, newer, group

cdef struct Group:
    int64_t owner, key  # in a free entry, `key` is the next free one
    int32_t oldest, newest
    int32_t first  # the oldest that has not been deleted


cdef class WindowStarts:
    cdef int64_t length, stride
    cdef Selector selector


cdef class GroupIndex:
    cdef BufferStorage storage
    cdef Ledger ledger
    cdef Py_ssize_t field
    cdef uint64_t bit  # the field's, among the storage's break bits
    cdef cnp.ndarray member_array, group_array
    cdef Member* members
    cdef Group* groups
    cdef int64_t filled, groups_used, free_group
    cdef KeyMap numbers
    cdef list starts
    # How many rows of its group came before each. NULL until a stride needs that.
    cdef cnp.ndarray ordinal_array
    cdef int64_t* ordinals

    cdef WindowStarts starts_for(self, int64_t length, int64_t stride)
    cdef int count_rows(self) except -1
    cdef void follow_hiding(self, int64_t slot) noexcept
    cdef bint has_starts(self, int64_t length, int64_t stride) noexcept
    cdef int link_all(self) except -1 nogil
    cdef int fill(self, WindowStarts starts) except -1
    cdef int add(self, int64_t count) except -1
    cdef int regroup(self, int64_t slot) except -1
    cdef void follow_presence(self, int64_t slot) noexcept
    cdef void follow_removals(self, const int64_t* slots, Py_ssize_t count) noexcept
    cdef void follow_priorities(
        self, const int64_t* slots, const double* priorities, Py_ssize_t count
    ) noexcept
    cdef bint is_start(self, WindowStarts starts, int64_t slot) noexcept
    cdef int32_t group_of(self, int64_t slot) except -1 nogil
    cdef int link(self, int32_t slot) except -1
    cdef void unlink(self, int32_t slot) noexcept
    cdef void set_first(self, Group* group, int32_t slot) noexcept
    cdef int32_t present_from(self, int32_t slot) noexcept
    cdef int64_t run_from(self, int64_t slot, int64_t most) noexcept
    cdef void review_windows(self, int64_t slot) noexcept
    cdef void review(self, WindowStarts starts, int64_t slot) noexcept
    cdef void mark(self, WindowStarts starts, int64_t slot, bint is_start) noexcept nogil


cdef inline bint ends_windows(GroupIndex index, int64_t slot) noexcept nogil:
    """Whether the row that followed this one in its group has been dropped from the ring."""
    return index.storage.break_bits != NULL and index.storage.break_bits[slot] & index.bit != 0
