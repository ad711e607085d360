"""A hash map from a writer and one of its keys to an integer, which works without the GIL."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t

from rbcore._primitives.kernels cimport mix
from rbcore._primitives.shadow cimport touch

import numpy as np

from rbcore._primitives.memory import allocate

cnp.import_array()


@cython.final
cdef class KeyMap:
    """Linear probing, in a table that is at most half full."""

    def __init__(self):
        self.reset(())

    cdef Py_ssize_t home(self, int64_t owner, int64_t key) noexcept nogil:
        return mix(mix(<uint64_t>owner) + <uint64_t>key) & self.mask

    cdef Entry* find(self, int64_t owner, int64_t key) noexcept nogil:
        """Return the key's entry, or the empty one where it belongs."""
        cdef Entry* entry
        cdef Py_ssize_t index = self.home(owner, key)
        while True:
            entry = &self.entries[index]
            if entry.value == ABSENT or (entry.key == key and entry.owner == owner):
                return entry
            index = (index + 1) & self.mask

    cdef int64_t get(self, int64_t owner, int64_t key) noexcept nogil:
        return self.find(owner, key).value

    cdef int put(self, int64_t owner, int64_t key, int64_t value) except -1 nogil:
        cdef Entry* entry = self.find(owner, key)
        self.count += entry.value == ABSENT
        touch(self.shadow, entry - self.entries, 1)
        entry[0] = Entry(owner, key, value)
        if 2 * self.count > self.mask:
            self.grow()
        return 0

    cdef int grow(self) except -1 nogil:
        """Double the table. Only the allocation takes the GIL, since the rest can take long."""
        cdef const Entry* old = self.entries
        cdef Py_ssize_t index, size = self.mask + 1
        with gil:
            self.outgrown, self.table = self.table, allocate((2 * size, 3), np.int64)
            self.entries, self.shadow = <Entry*>cnp.PyArray_DATA(self.table), None
        self.mask = 2 * size - 1
        for index in range(2 * size):
            self.entries[index].value = ABSENT
        for index in range(size):
            if old[index].value != ABSENT:
                self.find(old[index].owner, old[index].key)[0] = old[index]
        with gil:
            self.outgrown = None
        return 0

    cdef void remove(self, int64_t owner, int64_t key) noexcept nogil:
        cdef Py_ssize_t gap = self.find(owner, key) - self.entries, index, displaced
        cdef Entry* entry
        if self.entries[gap].value == ABSENT:
            return
        # Close the gap, because tombstones would pile up as streams come and go.
        index = (gap + 1) & self.mask
        touch(self.shadow, gap, 1)
        while self.entries[index].value != ABSENT:
            entry = &self.entries[index]
            displaced = (index - self.home(entry.owner, entry.key)) & self.mask
            if displaced >= (index - gap) & self.mask:
                self.entries[gap] = entry[0]
                gap = index
                touch(self.shadow, gap, 1)
            index = (index + 1) & self.mask
        self.entries[gap].value = ABSENT
        self.count -= 1

    cdef int remove_owner(self, int64_t owner) except -1:
        items = self.items()
        return self.reset(items[items[:, 0] != owner])

    cdef cnp.ndarray items(self):
        """Return a row of owner, key and value for each entry."""
        return self.table[self.table[:, 2] != ABSENT]

    cdef Shadow freeze(self):
        """Return the table as it is now, empty entries and all. To end that, drop `shadow`."""
        self.shadow = Shadow(self.table, self.mask + 1, 0)
        return self.shadow

    cdef int reset(self, items) except -1:
        """Hold just these items, in a table of a size that suits them."""
        cdef cnp.ndarray source = np.ascontiguousarray(items, np.int64).reshape(-1, 3)
        cdef const Entry* entries = <Entry*>cnp.PyArray_DATA(source)
        cdef Py_ssize_t index, size = 16
        while size < 3 * len(source):
            size *= 2
        self.table = np.full((size, 3), ABSENT, np.int64)
        self.entries, self.shadow = <Entry*>cnp.PyArray_DATA(self.table), None
        self.mask = size - 1
        self.count = 0
        for index in range(len(source)):
            self.put(entries[index].owner, entries[index].key, entries[index].value)
        return 0
