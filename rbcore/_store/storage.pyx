"""A storage's defaults, and the plain ring of packed rows. storage.pxd explains each call."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from rbcore._rows.packing cimport Span
from rbcore._store.ledger cimport GONE, OPEN, slot_from_head

import numpy as np

from rbcore._errors import require, require_integer
from rbcore._primitives.memory import allocate

cnp.import_array()

cdef enum:
    BLOCK = 512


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

    cdef dict counts(self):
        raise NotImplementedError

    cdef object measure(self, header, RowFormat format):
        raise NotImplementedError

    cdef int save(self, sections) except -1:
        raise NotImplementedError

    cdef int load(self, header, sections) except -1:
        raise NotImplementedError

    cdef int64_t owner_of(self, int64_t slot) noexcept:
        return 0

    cdef int64_t key_of(self, int64_t slot, Py_ssize_t field) noexcept:
        return 0

    cdef int move_to_front(self, slots) except -1:
        raise NotImplementedError


@cython.final
cdef class RowStorage(BufferStorage):
    cdef cnp.ndarray row_array, owner_array, blank_row
    cdef char* rows
    cdef int64_t* row_owners
    cdef bint has_owners

    def __init__(self):
        self.kind, self.settings, self.rows_stand_alone = "rows", {}, True

    cdef int open(self, Schema schema) except -1:
        BufferStorage.open(self, schema)
        self.outputs = Outputs(schema, [1] * len(schema.fields))
        self.row_array = allocate((self.ledger.ring.capacity, schema.row_bytes), np.uint8)
        # Who wrote each row, to tell writers' groups apart. Untouched while there is only one.
        self.owner_array = allocate((self.ledger.ring.capacity,), np.int64, sparse=True)
        self.blank_row = allocate((schema.row_bytes,), np.uint8, sparse=True)
        self.rows = cnp.PyArray_BYTES(self.row_array)
        self.row_owners = <int64_t*>cnp.PyArray_DATA(self.owner_array)
        self.stored_row_bytes = self.batch_row_bytes = schema.row_bytes
        return 0

    cdef int store(
        self, Rows rows, int64_t owner, Py_ssize_t start, Py_ssize_t stop
    ) except -1 nogil:
        cdef int64_t slot, count, index, width = self.format.rest.width
        self.has_owners |= owner != 0
        while start < stop:
            slot = self.ledger.ring.head
            count = min(stop - start, self.ledger.ring.capacity - slot)
            self.format.rest.pack(rows.cells, start, count, self.rows + slot * width)
            if self.has_owners:
                for index in range(slot, slot + count):
                    self.row_owners[index] = owner
            self.ledger.append(count, rows.priorities + start if rows.priorities else NULL)
            start += count
        return 0

    cdef void patch(self, int64_t slot, Rows rows, Py_ssize_t row) noexcept nogil:
        self.format.rest.patch(rows.cells, row, self.rows + slot * self.format.rest.width)

    cdef int fetch(self, const int64_t* slots, Rows batch) except -1 nogil:
        cdef const char* sources[BLOCK]
        cdef const char* blank = cnp.PyArray_BYTES(self.blank_row)
        cdef int64_t slot
        cdef Py_ssize_t index, count, done = 0, width = self.format.rest.width
        while done < batch.count:
            count = min(batch.count - done, <Py_ssize_t>BLOCK)
            for index in range(count):
                slot = slots[done + index]
                sources[index] = blank if slot < 0 else self.rows + slot * width
            self.format.rest.gather(sources, count, batch.cells, done, 1)
            done += count
        return 0

    cdef set owners(self):
        if not self.has_owners:
            return set()
        return set(np.unique(self.owner_array[: self.ledger.ring.filled]).tolist())

    cdef dict counts(self):
        cdef int64_t stored = self.ledger.ring.filled
        # A deleted row still parts windows, unless it is older than all that are held.
        while stored and self.ledger.status[slot_from_head(self.ledger, stored)] == GONE:
            stored -= 1
        return {"stored": stored, "owners": stored if self.has_owners else 0}

    cdef object measure(self, header, RowFormat format):
        stored, owners = header["stored"], require_integer(header, "owners", 0, header["stored"])
        require(owners in (0, stored), "only some rows have a writer")
        return 0 if format is None else stored * format.rest.width + owners * sizeof(int64_t)

    cdef int save(self, sections) except -1:
        sections.write_slots(self.row_array)
        if self.has_owners:
            sections.write_slots(self.owner_array)
        return 0

    cdef int load(self, header, sections) except -1:
        status = self.ledger.status_array[: self.ledger.ring.filled]
        require(status.max(initial=0) <= OPEN, "a row has an unknown status")
        sections.read_slots(self.row_array)
        if self.has_owners:
            self.owner_array.fill(0)
        self.has_owners = header["owners"] > 0
        if self.has_owners:
            sections.read_slots(self.owner_array)
        return 0

    cdef int64_t owner_of(self, int64_t slot) noexcept:
        return self.row_owners[slot] if self.has_owners else 0

    cdef int64_t key_of(self, int64_t slot, Py_ssize_t field) noexcept:
        cdef const Span* span = &self.format.rest.spans[field]
        cdef int64_t key = 0
        memcpy(&key, self.rows + slot * self.format.rest.width + span.offset, span.nbytes)
        return key

    cdef int move_to_front(self, slots) except -1:
        rows, owners = self.row_array[slots], self.owner_array[slots]
        self.row_array[: len(slots)], self.owner_array[: len(slots)] = rows, owners
        return 0
