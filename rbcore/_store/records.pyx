"""The plain ring of packed rows. storage.pxd explains each call."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memmove, memset

from rbcore._primitives.keymap cimport ABSENT, KeyMap
from rbcore._primitives.shadow cimport Shadow, touch
from rbcore._rows.packing cimport Outputs, RowFormat, Span
from rbcore._rows.schema cimport Rows, Schema
from rbcore._store.ledger cimport GONE, OPEN, slot_from_head
from rbcore._store.moment cimport DATA, Moment
from rbcore._store.storage cimport BufferStorage, break_bit

import numpy as np

from rbcore._errors import require, require_integer
from rbcore._primitives.memory import allocate
from rbcore._rows.fields import is_key

cnp.import_array()

cdef enum:
    BLOCK = 512


@cython.final
cdef class RowStorage(BufferStorage):
    cdef cnp.ndarray owner_array, break_array, blank_row
    cdef list key_fields
    cdef char* rows
    cdef int64_t* row_owners
    cdef bint has_owners
    cdef Shadow old_rows, old_owners, old_breaks

    def __init__(self):
        self.kind, self.settings, self.rows_stand_alone = "rows", {}, True

    cdef int open(self, Schema schema) except -1:
        BufferStorage.open(self, schema)
        self.outputs = Outputs(schema, [1] * len(schema.fields))
        self.row_array = self.space.allocate((self.ledger.ring.capacity, schema.row_bytes))
        self.parts = (self.format.rest,)
        # Who wrote each row, to tell writers' groups apart. Untouched while there is only one.
        self.owner_array = allocate((self.ledger.ring.capacity,), np.int64, sparse=True)
        self.blank_row = allocate((schema.row_bytes,), np.uint8, sparse=True)
        self.rows = cnp.PyArray_BYTES(self.row_array)
        self.row_owners = <int64_t*>cnp.PyArray_DATA(self.owner_array)
        self.key_fields = [index for index, field in enumerate(schema.fields) if is_key(field)]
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
            self.touch(slot, count)
            if self.blobs is not None and slot < self.ledger.ring.filled:
                self.hold(slot, count, -1)
                self.emptied = max(self.emptied - count, 0)
            self.format.rest.pack(rows.cells, start, count, self.rows + slot * width)
            self.hold(slot, count, 1)
            if self.has_owners:
                for index in range(slot, slot + count):
                    self.row_owners[index] = owner
            if self.break_bits:
                memset(self.break_bits + slot, 0, count * sizeof(uint64_t))
            self.ledger.append(count, rows.priorities + start if rows.priorities else NULL)
            start += count
        return 0

    cdef void patch(self, int64_t slot, Rows rows, Py_ssize_t row) noexcept nogil:
        touch(self.old_rows, slot, 1)
        if self.break_bits and self.break_bits[slot]:
            self.leave_breaks(slot, rows, row)
        self.hold(slot, 1, -1)
        self.format.rest.patch(rows.cells, row, self.rows + slot * self.format.rest.width)
        self.hold(slot, 1, 1)

    cdef inline void hold(self, int64_t slot, int64_t count, int change) noexcept nogil:
        cdef int64_t index
        for index in range(slot, slot if self.blobs is None else slot + count):
            self.blobs.hold(self.format.rest, self.rows + index * self.format.rest.width, change)

    cdef void reclaim(self, int64_t slot) noexcept nogil:
        touch(self.old_rows, slot, 1)
        self.blobs.release(self.format.rest, self.rows + slot * self.format.rest.width)

    cdef void leave_breaks(self, int64_t slot, Rows rows, Py_ssize_t row) noexcept nogil:
        """A row that changes its group leaves the break behind, with the row before it."""
        cdef Py_ssize_t field, size, fields = self.format.rest.count
        cdef int64_t key, older
        for field in range(fields):
            size = self.format.rest.spans[field].nbytes
            if not self.break_bits[slot] & break_bit(field) or not rows.cells[field].data:
                continue
            if size > 8:  # it only shares the bit
                continue
            key = 0
            memcpy(&key, rows.cells[field].data + row * rows.cells[field].stride, size)
            if key != self.key_of(slot, field):
                older = self.older_in_group(slot, field)
                if older >= 0 and self.ledger.status[older] != GONE:
                    touch(self.old_breaks, older, 1)
                    self.break_bits[older] |= break_bit(field)
                if fields <= 64:  # or else another field may share the bit
                    touch(self.old_breaks, slot, 1)
                    self.break_bits[slot] &= ~break_bit(field)
                self.moved_breaks = True

    cdef int64_t older_in_group(self, int64_t slot, Py_ssize_t field) noexcept nogil:
        cdef int64_t owner = self.owner_of(slot), key = self.key_of(slot, field)
        cdef int64_t oldest = slot_from_head(self.ledger, self.ledger.ring.filled)
        while slot != oldest:
            slot = (slot or self.ledger.ring.capacity) - 1
            if self.key_of(slot, field) == key and self.owner_of(slot) == owner:
                return slot
        return -1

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

    cdef object prepare_slide(self, cnp.ndarray slots, cnp.ndarray kept):
        """Return the break bits that each row gains, or None if none does."""
        cdef cnp.ndarray gained = np.zeros(len(slots), np.uint64)
        cdef uint64_t* bits = <uint64_t*>cnp.PyArray_DATA(gained)
        cdef const int64_t* slot_at = <int64_t*>cnp.PyArray_DATA(slots)
        cdef int64_t position, owner, key, first_kept = kept.argmax()
        cdef Py_ssize_t field
        cdef KeyMap dropped  # the groups whose next row is
        for field in self.key_fields:
            dropped = KeyMap()
            for position in range(len(slots) - 1, first_kept - 1, -1):
                owner, key = self.owner_of(slot_at[position]), self.key_of(slot_at[position], field)
                if not cnp.PyArray_BYTES(kept)[position]:
                    dropped.put(owner, key, 1)
                elif dropped.get(owner, key) != ABSENT:
                    bits[position] |= break_bit(field)
                    dropped.remove(owner, key)
        if not gained.any():
            return None
        if not self.break_bits:
            self.allocate_breaks()
        return gained

    cdef int allocate_breaks(self) except -1:
        self.break_array = allocate((self.ledger.ring.capacity,), np.uint64, sparse=True)
        self.break_bits = <uint64_t*>cnp.PyArray_DATA(self.break_array)
        return 0

    cdef int slide(self, cnp.ndarray slots, cnp.ndarray kept, plan) except -1:
        cdef const int64_t* slot_at = <int64_t*>cnp.PyArray_DATA(slots)
        cdef const uint64_t* gained = NULL if plan is None else <uint64_t*>cnp.PyArray_DATA(plan)
        cdef int64_t position, slot, target, end = len(slots), width = self.format.rest.width
        for position in range(len(slots) - 1, -1, -1):
            if not cnp.PyArray_BYTES(kept)[position]:
                continue
            end -= 1
            slot, target = slot_at[position], slot_at[end]
            self.touch(target, 1)
            memmove(self.rows + target * width, self.rows + slot * width, width)
            if self.blobs is not None and slot != target:
                self.touch(slot, 1)
                self.blobs.blank(self.format.rest, self.rows + slot * width)
            if self.has_owners:
                self.row_owners[target] = self.row_owners[slot]
            if self.break_bits:
                self.break_bits[target] = self.break_bits[slot]
            if gained:
                self.break_bits[target] |= gained[position]
        return 0

    cdef int clear(self) except -1:
        self.break_array, self.break_bits, self.old_breaks = None, NULL, None
        return 0

    cdef int freeze(self, Moment moment) except -1:
        self.old_rows = moment.add("rows", self.row_array, DATA, 0)
        if self.has_owners:
            self.old_owners = moment.add("owners", self.owner_array, DATA, 0)
        if self.break_bits:
            self.old_breaks = moment.add("breaks", self.break_array, DATA, 1)
        return 0

    cdef void thaw(self) noexcept:
        self.old_rows = self.old_owners = self.old_breaks = None

    cdef inline void touch(self, int64_t slot, int64_t count) noexcept nogil:
        if self.old_rows is not None:
            self.old_rows.keep(slot, count)
            touch(self.old_owners, slot, count)
            touch(self.old_breaks, slot, count)

    cdef dict counts(self, Moment moment):
        # A deleted row still parts windows, unless it is older than all that are held.
        stored = moment.count_from_oldest_held()
        counts = {"stored": stored, "owners": stored if "owners" in moment else 0}
        counts |= self.count_records(moment, stored)
        for bits in moment.blocks("breaks", stored, again=True) if "breaks" in moment else ():
            if bits.any():
                return counts | {"breaks": stored}
        return counts

    cdef object measure(self, header, RowFormat format):
        stored, owners = header["stored"], require_integer(header, "owners", 0, header["stored"])
        require(owners in (0, stored), "only some rows have a writer")
        breaks = require_integer(header, "breaks", stored, stored) if "breaks" in header else 0
        if format is None:
            return 0
        return stored * format.rest.width + (owners + breaks) * sizeof(int64_t)

    cdef int save(self, Moment moment, dict counts, stream) except -1:
        self.save_records(moment, counts["stored"], stream)
        for name in "owners", "breaks":
            if counts.get(name):
                moment.write(name, stream, counts[name])
        return 0

    cdef int load(self, header, sections) except -1:
        status = self.ledger.status_array[: self.ledger.ring.filled]
        require(status.max(initial=0) <= OPEN, "a row has an unknown status")
        self.load_records(header, sections)
        if self.has_owners:
            self.owner_array.fill(0)
        self.has_owners = header["owners"] > 0
        if self.has_owners:
            sections.read_slots(self.owner_array)
        return self.load_breaks(sections) if "breaks" in header else 0

    cdef int load_breaks(self, sections) except -1:
        cdef uint64_t known = 0
        for field in self.key_fields:
            known |= break_bit(field)
        self.allocate_breaks()
        sections.read_slots(self.break_array)
        found = int(np.bitwise_or.reduce(self.break_array[: self.ledger.ring.filled]))
        require(not found & ~known, "a row has a break in a field that is no integer")
        return 0

    cdef int64_t owner_of(self, int64_t slot) noexcept nogil:
        return self.row_owners[slot] if self.has_owners else 0

    cdef int64_t key_of(self, int64_t slot, Py_ssize_t field) noexcept nogil:
        cdef const Span* span = &self.format.rest.spans[field]
        cdef int64_t key = 0
        memcpy(&key, self.rows + slot * self.format.rest.width + span.offset, span.nbytes)
        return key
