"""One draw of windows or of whole groups.

Under `max_uses` a run uses all of its rows, and so can spoil the runs that overlap it. Only trying
tells whether there are enough, so a draw is made first, and then either kept or undone.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcpy

from rbcore._primitives.slotset cimport size_of
from rbcore._store.groups cimport NONE, WHOLE, Member
from rbcore._store.ledger cimport OPEN, is_present

cnp.import_array()


@cython.final
cdef class RunDraw:
    """Callers hold the buffer's lock, and follow `choose` with `keep` or `undo`."""

    def __dealloc__(self):
        PyMem_Free(self.starts)

    def __init__(self, GroupIndex groups, Py_ssize_t count, Py_ssize_t length, bint pad, bint replace):
        self.groups, self.ledger = groups, groups.ledger
        self.count, self.length, self.replace = count, length, replace
        self.start_length = 1 if pad else length
        self.selector = groups.selector_for(self.start_length)
        memcpy(self.random, self.ledger.random, sizeof(self.random))

    cdef bint is_possible(self) except -1:
        """Say whether `choose` would succeed, and change nothing."""
        if not self.ledger.max_uses:
            return not self.is_ruled_out()
        try:
            return self.choose()
        finally:
            self.undo()

    cdef bint is_ruled_out(self) noexcept:
        cdef int64_t size = size_of(self.selector.drawable)
        if self.ledger.max_uses and self.count > self.ledger.held * self.ledger.max_uses:
            return True
        return size < (1 if self.replace else self.count)

    cdef bint choose(self) except -1:
        """Fill `slots` and `masses`, or return False if there are too few runs."""
        cdef Selector selector = self.selector
        cdef bint one_by_one = self.ledger.max_uses or not self.replace or self.length == WHOLE
        cdef Py_ssize_t step = 1 if one_by_one else self.count
        if self.is_ruled_out():
            return False
        self.starts = <int64_t*>PyMem_Malloc(self.count * (2 * sizeof(int64_t) + sizeof(double)))
        if self.starts == NULL:
            raise MemoryError(f"cannot allocate a batch of {self.count:,}. Draw a smaller one.")
        self.ends = self.starts + self.count
        self.masses = <double*>(self.ends + self.count)
        self.reserve(self.count * (self.length or 1))
        selector.cursor = self.ledger.ring.head
        while self.drawn < self.count:
            if not size_of(selector.drawable):
                return False
            selector.draw(
                &self.ledger.ring, self.random, self.starts + self.drawn, self.masses + self.drawn,
                step,
            )
            if self.length == WHOLE:
                self.walk_group()
            else:
                self.walk_windows(step)
            if not self.replace:
                selector.withdraw(self.starts[self.drawn])
            self.drawn += step
            # A group that lost its first row would come up again under its second.
            if self.replace or self.length != WHOLE:
                self.spend()
        self.spend()
        return True

    cdef int reserve(self, Py_ssize_t size) except -1:
        cdef cnp.npy_intp shape = size
        cdef cnp.ndarray array = cnp.PyArray_EMPTY(1, &shape, cnp.NPY_INT64, 0)
        if self.size:
            memcpy(cnp.PyArray_DATA(array), self.slots, self.size * sizeof(int64_t))
        self.slot_array = array
        self.slots = <int64_t*>cnp.PyArray_DATA(array)
        return 0

    cdef void walk_windows(self, Py_ssize_t count) noexcept:
        """All windows take one step before any takes the next, so that cache misses overlap."""
        cdef const Member* members = self.groups.members
        cdef int64_t* slots = self.slots + self.size
        cdef Py_ssize_t index, position, length = self.length
        cdef bint may_end = self.start_length < length
        cdef int64_t slot
        for index in range(count):
            slots[index * length] = self.starts[self.drawn + index]
        for position in range(1, length):
            for index in range(count):
                slot = slots[index * length + position - 1]
                if slot != NONE:
                    slot = members[slot].newer
                if may_end and slot != NONE and not is_present(self.ledger, slot):
                    slot = NONE
                slots[index * length + position] = slot
        self.size += count * length

    cdef int walk_group(self) except -1:
        cdef int64_t slot = self.starts[self.drawn]
        while slot != NONE:
            if self.size == cnp.PyArray_DIM(self.slot_array, 0):
                self.reserve(2 * self.size)
            self.slots[self.size] = slot
            self.size += 1
            slot = self.groups.present_from(self.groups.members[slot].newer)
        self.ends[self.drawn] = self.size
        return 0

    cdef void spend(self) noexcept:
        """Count a use for each row that was chosen since the last call."""
        cdef int64_t slot
        while self.ledger.max_uses and self.spent < self.size:
            slot = self.slots[self.spent]
            self.spent += 1
            if slot != NONE:
                self.ledger.uses[slot] += 1
                if not is_present(self.ledger, slot):
                    self.groups.follow_presence(slot)

    cdef void keep(self) noexcept:
        cdef int64_t index, slot
        for index in range(self.spent):
            slot = self.slots[index]
            if slot != NONE and self.ledger.status[slot] == OPEN:
                if not is_present(self.ledger, slot):
                    self.ledger.remove(slot)
        self.put_back_starts()

    cdef void undo(self) noexcept:
        cdef int64_t index, slot
        for index in range(self.spent):
            slot = self.slots[index]
            if slot != NONE:
                self.ledger.uses[slot] -= 1
                if self.ledger.uses[slot] == self.ledger.max_uses - 1:
                    self.groups.follow_presence(slot)
        self.put_back_starts()

    cdef void put_back_starts(self) noexcept:
        cdef Py_ssize_t index
        for index in range(0 if self.replace else self.drawn):
            self.groups.review(self.selector, self.start_length, self.starts[index])
