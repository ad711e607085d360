"""Who holds which of a queue's rows."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from rbcore._primitives.keymap cimport ABSENT, KeyMap

import time
from collections import Counter

import numpy as np

cnp.import_array()


cdef cnp.ndarray as_ids(ids):
    return cnp.PyArray_FROMANY(ids, cnp.NPY_INT64, 1, 1, cnp.NPY_ARRAY_IN_ARRAY)


cdef inline int64_t* first_of(cnp.ndarray ids) noexcept:
    return <int64_t*>cnp.PyArray_DATA(ids)


@cython.final
cdef class Lease:
    """The rows that one call still holds. If `drawn`, they only wait for word of their delivery."""

    cdef readonly object holder, call
    cdef readonly bint drawn
    cdef readonly Py_ssize_t count
    cdef public double since
    cdef int64_t number
    cdef cnp.ndarray given  # its rows, and those that have left it since
    cdef KeyMap numbers

    @property
    def rows(self):
        cdef cnp.ndarray rows = np.empty(len(self.given), np.int64)
        cdef Py_ssize_t index, count = 0
        for index in range(len(self.given)):
            if self.numbers.get(0, first_of(self.given)[index]) == self.number:
                first_of(rows)[count] = first_of(self.given)[index]
                count += 1
        return rows[:count]


@cython.final
cdef class Leases:
    """Iterating gives the oldest first. `drawn_rows` counts those that are on their way."""

    cdef readonly Py_ssize_t drawn_rows
    cdef dict by_call, by_number
    cdef KeyMap numbers  # of each row's lease
    cdef int64_t last_number

    def __init__(self):
        self.by_call, self.by_number, self.numbers = {}, {}, KeyMap()

    def __iter__(self):
        return iter(self.by_call.values())

    def __bool__(self):
        return bool(self.by_call)

    def get(self, holder, call):
        return self.by_call.get((holder, call))

    def taken(self):
        """How many rows each holder has taken."""
        counts = Counter()
        for lease in self:
            if not lease.drawn:
                counts[lease.holder] += lease.count
        return counts

    def rows_of(self, holder, *, drawn):
        rows = [each.rows for each in self if each.holder == holder and each.drawn == drawn]
        return np.concatenate([np.empty(0, np.int64), *rows])

    def add(self, holder, call, ids, drawn):
        """Lease rows. Any that has a lease already is passed over."""
        cdef cnp.ndarray rows = as_ids(ids).copy()
        cdef Py_ssize_t index, count = 0
        cdef Lease lease = self.by_call.get((holder, call))
        if lease is None:
            self.last_number += 1
            lease = Lease()
            lease.holder, lease.call, lease.drawn = holder, call, drawn
            lease.since, lease.number = time.monotonic(), self.last_number
            lease.numbers = self.numbers
        earlier = lease.rows if lease.count else None
        for index in range(len(rows)):
            if self.numbers.get(0, first_of(rows)[index]) == ABSENT:
                self.numbers.put(0, first_of(rows)[index], lease.number)
                first_of(rows)[count] = first_of(rows)[index]
                count += 1
        if count:
            rows = rows[:count]
            lease.given = rows if earlier is None else np.concatenate([earlier, rows])
            lease.count += count
            self.drawn_rows += count * lease.drawn
            self.by_call[holder, call] = self.by_number[lease.number] = lease

    def end(self, ids, holder=None):
        """End the leases on these rows, or only a `holder`'s takes. Return those that had one."""
        cdef cnp.ndarray rows = as_ids(ids)
        cdef cnp.ndarray ended = np.empty(len(rows), np.int64)
        cdef Py_ssize_t index, count = 0
        cdef int64_t row, number
        cdef Lease lease = None
        for index in range(len(rows)):
            row = first_of(rows)[index]
            number = self.numbers.get(0, row)
            if number == ABSENT:
                continue
            if lease is None or lease.number != number:
                lease = self.by_number[number]
            if holder is not None and (lease.drawn or lease.holder != holder):
                continue
            self.numbers.remove(0, row)
            self.drawn_rows -= lease.drawn
            first_of(ended)[count] = row
            count += 1
            lease.count -= 1
            if not lease.count:
                del self.by_call[lease.holder, lease.call], self.by_number[number]
        return ended[:count]
