"""The few group indexes that a buffer keeps, and draws from them. indexes.pxd explains the calls."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from rbcore._primitives.slotset cimport size_of
from rbcore._store.groups cimport BLOCK, NONE, WHOLE, Member, ends_windows
from rbcore._store.ledger cimport OPEN, is_present, slot_from_head, touch_slots

from rbcore._errors import SchemaError
from rbcore._rows.fields import is_key, label

cnp.import_array()

cdef enum:
    MOST_FIELDS = 4


@cython.final
cdef class Indexes:
    def __init__(self, BufferStorage storage):
        self.storage = storage
        self.fields = {}
        self.kept = []

    cdef RunDraw plan(
        self, Py_ssize_t count, Py_ssize_t length, by, bint pad, bint replace, Py_ssize_t stride
    ):
        return RunDraw(self.groups_by(by), count, length, pad, replace, stride)

    cdef bint is_built(self, Py_ssize_t length, by, bint pad, Py_ssize_t stride) except -1:
        cdef Py_ssize_t field = self.find_field(by)
        cdef GroupIndex groups
        for groups in self.kept:
            if groups.field == field:
                return groups.has_starts(1 if pad else length, stride)
        return False

    cdef GroupIndex groups_by(self, by):
        cdef Py_ssize_t index, field = self.find_field(by)
        cdef GroupIndex groups
        for index in range(len(self.kept)):
            groups = self.kept[index]
            if groups.field == field:
                if index:
                    self.kept.insert(0, self.kept.pop(index))
                return groups
        groups = GroupIndex(self.storage, field)
        self.kept = [groups, *self.kept[: MOST_FIELDS - 1]]
        return groups

    cdef Py_ssize_t find_field(self, by) except -2:
        if by is None:
            return -1
        if by in self.fields:
            return self.fields[by]
        path = by if isinstance(by, tuple) else (by,)
        usable = {
            field.path: index
            for index, field in enumerate(self.storage.schema.fields)
            if is_key(field)
        }
        if path not in usable:
            names = ", ".join([repr(known if len(known) > 1 else known[0]) for known in usable])
            raise SchemaError(
                f"cannot group by {label(path)}: it is not a field with one integer for each row. "
                + (f"Use one of {names}." if names else "Give the rows such a field.")
            )
        self.fields[by] = usable[path]
        return usable[path]

    cdef int follow_insert(self, int64_t count) except -1:
        cdef GroupIndex groups
        if count >= self.storage.ledger.ring.capacity:
            self.kept = []
        try:
            for groups in self.kept:
                groups.add(count)
        except MemoryError:
            self.kept = []  # the rows are in, so the call must not fail
        return 0

    cdef int follow_update(self, const int64_t* ids, Rows rows) except -1:
        cdef GroupIndex groups
        cdef int64_t row, slot
        try:
            for groups in self.kept:
                if groups.field < 0 or not rows.cells[groups.field].data:
                    continue
                if groups.ordinals:  # Any number of rows may now have another place.
                    self.drop_strides()
                    continue
                for row in range(rows.count):
                    slot = groups.ledger.slot_of(ids[row])
                    if slot >= 0:
                        groups.regroup(slot)
        except MemoryError:
            self.kept = []
        return 0

    cdef void follow_removals(self, const int64_t* slots, Py_ssize_t count) noexcept:
        cdef GroupIndex groups
        cdef Py_ssize_t index, size
        cdef int64_t gone[BLOCK]
        for groups in self.kept:
            size = 0
            for index in range(count):
                if slots[index] >= 0 and groups.ledger.status[slots[index]] != OPEN:
                    gone[size] = slots[index]
                    size += 1
                if size == BLOCK or index == count - 1:
                    groups.follow_removals(gone, size)
                    size = 0

    cdef int drop_strides(self) except -1:
        self.kept = [each for each in self.kept if (<GroupIndex>each).ordinals == NULL]
        return 0

    cdef void follow_emptying(self, int64_t slot) noexcept:
        cdef GroupIndex groups
        for groups in self.kept:
            groups.follow_presence(slot)
            groups.follow_hiding(slot)

    cdef void follow_releases(self, const int64_t* slots, Py_ssize_t count) noexcept:
        cdef GroupIndex groups
        cdef Py_ssize_t index
        for groups in self.kept:
            for index in range(count):
                groups.follow_presence(slots[index])

    cdef void unlink_oldest(self, int64_t count) noexcept:
        cdef GroupIndex groups
        cdef int64_t position
        for groups in self.kept:
            for position in range(count):
                groups.unlink(<int32_t>slot_from_head(groups.ledger, groups.filled - position))

    cdef int link_oldest(self, int64_t count) except -1:
        cdef GroupIndex groups
        cdef int64_t position
        try:
            for groups in self.kept:
                # Newest first, so that each goes straight to the front of its group.
                for position in range(count - 1, -1, -1):
                    groups.link(<int32_t>slot_from_head(groups.ledger, groups.filled - position))
        except MemoryError:
            self.kept = []
        return 0

    cdef void follow_priorities(
        self, const int64_t* slots, const double* priorities, Py_ssize_t count
    ) noexcept:
        cdef GroupIndex groups
        for groups in self.kept:
            groups.follow_priorities(slots, priorities, count)


@cython.final
cdef class RunDraw:
    """Under `max_uses` a run uses all of its rows, and so can spoil the runs that overlap it.

    Only trying tells whether there are enough, so a draw is made first, and then kept or undone.
    """

    def __dealloc__(self):
        PyMem_Free(self.starts)

    def __init__(
        self, GroupIndex groups, Py_ssize_t count, Py_ssize_t length, bint pad, bint replace,
        Py_ssize_t stride,
    ):
        self.groups, self.ledger = groups, groups.ledger
        self.count, self.length, self.replace = count, length, replace
        self.most_rows = PY_SSIZE_T_MAX
        self.start_length = 1 if pad else length
        self.window_starts = groups.starts_for(self.start_length, stride)
        self.selector = self.window_starts.selector
        memcpy(self.random, self.ledger.random, sizeof(self.random))

    cdef bint is_possible(self) except -1:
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
        cdef Selector selector = self.selector
        cdef bint one_by_one = self.ledger.max_uses or not self.replace or self.length == WHOLE
        cdef Py_ssize_t step = 1 if one_by_one else self.count
        if self.is_ruled_out():
            return False
        if self.count > self.most_rows:
            raise too_many_rows(self.most_rows)
        self.starts = <int64_t*>PyMem_Malloc(self.count * (2 * sizeof(int64_t) + sizeof(double)))
        if self.starts == NULL:
            raise MemoryError(f"cannot allocate a batch of {self.count:,}. Draw a smaller one.")
        self.ends = self.starts + self.count
        self.masses = <double*>(self.ends + self.count)
        self.reserve(self.count * (self.length or 1))
        selector.begin()
        while self.drawn < self.count:
            if not size_of(selector.drawable):
                return False
            selector.draw(self.random, self.starts + self.drawn, self.masses + self.drawn, step)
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

    cdef cnp.ndarray with_earlier(self, Py_ssize_t burn_in):
        cdef cnp.npy_intp[2] shape = [self.count, burn_in + self.length]
        cdef cnp.ndarray array = cnp.PyArray_EMPTY(2, shape, cnp.NPY_INT64, 0)
        cdef int64_t* slots = <int64_t*>cnp.PyArray_DATA(array)
        cdef Py_ssize_t index, position
        cdef int64_t slot
        for index in range(self.count):
            memcpy(slots + burn_in, self.slots + index * self.length, self.length * sizeof(int64_t))
            slot = slots[burn_in]
            for position in range(burn_in - 1, -1, -1):
                slot = NONE if slot == NONE else self.groups.members[slot].older
                if slot != NONE:
                    if self.ledger.status[slot] != OPEN or ends_windows(self.groups, slot):
                        slot = NONE
                slots[position] = slot
            slots += burn_in + self.length
        return array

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
                if may_end and slot != NONE and ends_windows(self.groups, slot):
                    slot = NONE
                if slot != NONE:
                    slot = members[slot].newer
                if may_end and slot != NONE and not is_present(self.ledger, slot):
                    slot = NONE
                slots[index * length + position] = slot
        self.size += count * length

    cdef int walk_group(self) except -1:
        cdef int64_t slot = self.starts[self.drawn]
        while slot != NONE:
            if self.size == self.most_rows:
                raise too_many_rows(self.most_rows)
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
                touch_slots(self.ledger, slot, 1)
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
            self.groups.review(self.window_starts, self.starts[index])


cdef object too_many_rows(Py_ssize_t most):
    return OverflowError(f"these groups have more than {most:,} rows in all. Draw fewer.")
