"""A storage's defaults. storage.pxd explains each call."""

cimport cython
cimport numpy as cnp

from rbcore._store.ledger cimport GONE

cnp.import_array()


@cython.auto_pickle(False)
cdef class BufferStorage:
    cdef int open(self, Schema schema) except -1:
        self.schema, self.format = schema, RowFormat(schema)
        return 0

    cdef int store(
        self, Rows rows, int64_t owner, Py_ssize_t start, Py_ssize_t stop
    ) except -1 nogil:
        return 0

    cdef void patch(self, int64_t slot, Rows rows, Py_ssize_t row) noexcept nogil:
        pass

    cdef int clear(self) except -1:
        return 0

    cdef Rows allocate(self, Py_ssize_t count, Py_ssize_t length):
        return self.outputs.allocate(count, length)

    cdef int fetch(self, const int64_t* slots, Rows batch) except -1 nogil:
        return 0

    cdef dict arrange(self, Rows batch):
        return self.schema.nest(self.schema.root, batch.arrays)

    cdef set owners(self):
        return set()

    cdef int end_streams(self, int64_t owner) except -1:
        return 0

    cdef int check_queue(self) except -1:
        return 0

    cdef cnp.ndarray needed(self, cnp.ndarray slots):
        return self.ledger.status_array[slots] != GONE

    cdef object prepare_slide(self, cnp.ndarray slots, cnp.ndarray kept):
        raise NotImplementedError

    cdef int slide(self, cnp.ndarray slots, cnp.ndarray kept, plan) except -1:
        raise NotImplementedError

    cdef int freeze(self, Moment moment) except -1:
        raise NotImplementedError

    cdef void thaw(self) noexcept:
        pass

    cdef dict counts(self, Moment moment):
        raise NotImplementedError

    cdef object measure(self, header, RowFormat format):
        raise NotImplementedError

    cdef int save(self, Moment moment, dict counts, stream) except -1:
        raise NotImplementedError

    cdef int load(self, header, sections) except -1:
        raise NotImplementedError

    cdef int64_t owner_of(self, int64_t slot) noexcept nogil:
        return 0

    cdef int64_t key_of(self, int64_t slot, Py_ssize_t field) noexcept nogil:
        return 0
