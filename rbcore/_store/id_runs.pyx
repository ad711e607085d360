"""The ids of rows that have been moved, or that later ids have jumped away from.

A row's *place* is the id that it would have if ids ran without a gap up to the next one. A run is
rows whose ids rise with their places. Only the oldest rows are ever moved, so the runs are a stack.
"""

cimport cython
cimport numpy as cnp

import numpy as np

cnp.import_array()


@cython.final
cdef class IdRuns:
    def __init__(self):
        self.reset([(0, 0)])

    cdef int64_t place_of(self, int64_t row_id) noexcept nogil:
        cdef Py_ssize_t middle, low = 1, high = self.count
        cdef int64_t offset
        while low < high:
            middle = (low + high) // 2
            if self.runs[middle].first_id <= row_id:
                high = middle
            else:
                low = middle + 1
        if low == self.count:
            return -1
        offset = row_id - self.runs[low].first_id
        if offset >= self.runs[low - 1].place - self.runs[low].place:
            return -1
        return self.runs[low].place + offset

    cdef int64_t id_at(self, int64_t place) noexcept nogil:
        cdef Py_ssize_t middle, low = 1, high = self.count
        while low < high:
            middle = (low + high) // 2
            if self.runs[middle].place <= place:
                high = middle
            else:
                low = middle + 1
        return -1 if low == self.count else self.runs[low].first_id + place - self.runs[low].place

    cdef int skip(self, int64_t count) except -1:
        return self.reset(self.items() + count)

    cdef int jump(self, int64_t oldest, int64_t next_id, int64_t count) except -1:
        self.drop_before(oldest)
        older = self.items()[: self.count - (self.regular_from == next_id)] + (count, 0)
        return self.reset(np.vstack([older, (next_id + count, next_id + count)]))

    cdef int replace_before(self, int64_t end, cnp.ndarray ids) except -1:
        cdef const int64_t* values = <int64_t*>cnp.PyArray_DATA(ids)
        cdef Py_ssize_t index
        self.reserve(len(ids))
        self.drop_before(end)
        cdef Run* top = &self.runs[self.count - 1]
        top[0] = Run(end, top.first_id + end - top.place)
        for index in range(len(ids) - 1, -1, -1):
            end -= 1
            if values[index] != top.first_id - 1:
                top += 1
                self.count += 1
            top[0] = Run(end, values[index])
        self.regular_from = self.runs[0].place
        return 0

    cdef cnp.ndarray items(self):
        return np.flipud(self.array[: self.count])

    cdef int reset(self, items) except -1:
        self.array = np.array(np.flipud(items), np.int64, order="C")
        self.runs, self.count = <Run*>cnp.PyArray_DATA(self.array), len(self.array)
        self.regular_from = self.runs[0].place
        return 0

    cdef int reserve(self, Py_ssize_t more) except -1:
        if self.is_shared or self.count + more > len(self.array):
            array = np.empty((2 * self.count + more, 2), np.int64)
            array[: self.count] = self.array[: self.count]
            self.array, self.runs = array, <Run*>cnp.PyArray_DATA(array)
            self.is_shared = False
        return 0

    cdef void drop_before(self, int64_t place) noexcept:
        while self.count > 1 and self.runs[self.count - 2].place <= place:
            self.count -= 1
