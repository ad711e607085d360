"""Where rows' data lies: the interface, and the plain ring of packed rows."""

cimport numpy as cnp

import numpy as np

from rbcore._primitives.memory import allocate

cnp.import_array()

cdef enum:
    BLOCK = 512


cdef class BufferStorage:
    """The data of the rows that a ledger keeps track of. Callers hold the buffer's lock."""

    cdef int open(self, Schema schema) except -1:
        return 0

    cdef int check_queue(self) except -1:
        return 0

    cdef int move_to_front(self, slots) except -1:
        raise NotImplementedError

    cdef int store(
        self, Rows rows, int64_t owner, Py_ssize_t start, Py_ssize_t stop
    ) except -1 nogil:
        """Copy rows in at the head, and enter them in the ledger.

        Returns 1, once only, on finding that most steps break off their episodes.
        """
        return 0

    cdef Rows allocate(self, Py_ssize_t count, Py_ssize_t length):
        """Return room for `fetch` to fill. Needs no lock."""
        return self.outputs.allocate(count, length)

    cdef void fetch(self, const int64_t* slots, Rows batch) noexcept nogil:
        pass

    cdef dict arrange(self, Rows batch):
        """Return what `fetch` filled, as a batch's fields. Needs no lock."""
        return self.schema.nest(self.schema.root, batch.arrays)

    cdef void patch(self, int64_t slot, Rows rows, Py_ssize_t row) noexcept nogil:
        pass

    cdef int close_owner(self, int64_t owner) except -1:
        return 0

    cdef int clear(self) except -1:
        return 0

    cdef dict state(self):
        """Return views of the parts that are in use, and the counters."""
        return {}

    cdef dict room(self):
        """Return the whole arrays, for a snapshot to be read straight into."""
        return {}

    cdef int restore(self, state) except -1:
        """Take on a state, after the ledger has."""
        return 0


cdef class RowStorage(BufferStorage):
    def __init__(self):
        self.kind, self.settings, self.rows_stand_alone = "rows", {}, True

    cdef int move_to_front(self, slots) except -1:
        for array in self.row_array, self.owner_array:
            array[: len(slots)] = array[slots]
        return 0

    cdef int open(self, Schema schema) except -1:
        cdef Ledger ledger = self.ledger
        self.schema, self.format = schema, RowFormat(schema)
        self.outputs = Outputs(schema, [1] * len(schema.fields))
        self.row_array = allocate((ledger.ring.capacity, schema.row_bytes), np.uint8)
        # Who wrote each row, to tell writers' groups apart. Untouched while there is only one.
        self.owner_array = allocate((ledger.ring.capacity,), np.int64, sparse=True)
        self.blank_row = allocate((schema.row_bytes,), np.uint8, sparse=True)
        self.rows = cnp.PyArray_BYTES(self.row_array)
        self.owners = <int64_t*>cnp.PyArray_DATA(self.owner_array)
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
                    self.owners[index] = owner
            self.ledger.append(count, rows.priorities + start if rows.priorities else NULL)
            start += count
        return 0

    cdef void fetch(self, const int64_t* slots, Rows batch) noexcept nogil:
        """A negative slot is padding, and gives zeros."""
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

    cdef void patch(self, int64_t slot, Rows rows, Py_ssize_t row) noexcept nogil:
        self.format.rest.patch(rows.cells, row, self.rows + slot * self.format.rest.width)

    cdef dict state(self):
        filled = self.ledger.ring.filled
        return {
            "rows": self.row_array[:filled],
            "owners": self.owner_array[: filled if self.has_owners else 0],
        }

    cdef dict room(self):
        return {"rows": self.row_array, "owners": self.owner_array}

    cdef int restore(self, state) except -1:
        self.row_array[: self.ledger.ring.filled] = state["rows"]
        self.owner_array[: len(state["owners"])] = state["owners"]
        self.has_owners = len(state["owners"]) > 0
        return 0
