"""A storage's defaults. storage.pxd explains each call."""

cimport cython
cimport numpy as cnp

from rbcore._store.ledger cimport GONE
from rbcore._store.saved_blobs cimport (
    count_values,
    read_records,
    read_values,
    write_records,
    write_values,
)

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

    cdef Rows stow(self, Rows rows, int64_t owner, Py_ssize_t start, Py_ssize_t stop):
        return self.blobs.stow(rows, start, stop)

    cdef void reclaim(self, int64_t slot) noexcept nogil:
        pass

    cdef int empty(self, int64_t slot) except -1:
        return 0

    cdef int sweep(self, int64_t size) except -1:
        cdef Packing part
        cdef char* record
        while size > 0 and self.ledger.ring.filled:
            self.sweep_slot = (self.sweep_slot + 1) % self.ledger.ring.filled
            record = <char*>cnp.PyArray_GETPTR1(self.row_array, self.sweep_slot)
            for part in self.parts:
                size -= self.blobs.gather_strays(part, record) + 1
                record += part.width
        return 0

    cdef tuple fetch_as_added(self, cnp.ndarray slots):
        cdef Rows batch = self.allocate(len(slots), 0)
        self.fetch(<int64_t*>cnp.PyArray_DATA(slots), batch)
        return batch, None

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

    cdef dict count_records(self, Moment moment, int64_t stored):
        if moment.header["schema"] is None or self.blobs is None or not self.blobs.schema.has_variable:
            return {}
        return {"values": count_values(self.blobs, self.parts, moment, stored)}

    cdef int save_records(self, Moment moment, int64_t stored, stream) except -1:
        if self.blobs is None:
            moment.write("rows", stream, stored)
            return 0
        has_values = self.blobs.schema.has_variable
        blocks = moment.blocks("rows", stored, again=has_values)
        write_records(self.blobs, self.parts, moment, blocks, stream)
        return write_values(self.blobs, self.parts, moment, stored, stream) if has_values else 0

    cdef int load_records(self, header, sections) except -1:
        if self.blobs is None:
            sections.read_slots(self.row_array)
            return 0
        self.row_array[self.ledger.oldest_slots(header["filled"] - header["stored"])] = 0
        read_records(self.blobs, self.parts, self.row_array, sections.blocks(), sections.stream)
        if self.blobs.schema.has_variable:
            read_values(self.blobs, self.parts, self.row_array, sections, header["values"])
        for slot in (self.ledger.status_array[: header["filled"]] == GONE).nonzero()[0].tolist():
            self.reclaim(slot)
        return 0

    cdef int number_groups(self) except -1:
        return 0

    cdef int64_t owner_of(self, int64_t slot) noexcept nogil:
        return 0

    cdef int64_t key_of(self, int64_t slot, Py_ssize_t field) noexcept nogil:
        return 0
