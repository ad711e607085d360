"""The few group indexes that a buffer keeps. Any can be dropped, as its next use rebuilds it."""

cimport cython

from rbcore._store.groups cimport BLOCK
from rbcore._store.ledger cimport GONE

from rbcore._errors import SchemaError
from rbcore._rows.fields import label

cdef enum:
    MOST_FIELDS = 4


@cython.final
cdef class Indexes:
    """Callers hold the buffer's lock, and report each change after they have made it."""

    def __init__(self, RowStorage storage, sampler):
        self.storage, self.sampler = storage, sampler
        self.fields = {}
        self.kept = []

    cdef GroupIndex groups_by(self, by):
        cdef Py_ssize_t index, field = self.find_field(by)
        cdef GroupIndex groups
        for index in range(len(self.kept)):
            groups = self.kept[index]
            if groups.field == field:
                if index:
                    self.kept.insert(0, self.kept.pop(index))
                return groups
        groups = GroupIndex(self.storage, self.sampler, field)
        self.kept = [groups, *self.kept[: MOST_FIELDS - 1]]
        return groups

    cdef Py_ssize_t find_field(self, by) except -1:
        if by in self.fields:
            return self.fields[by]
        path = by if isinstance(by, tuple) else (by,)
        usable = {
            field.path: index
            for index, field in enumerate(self.storage.schema.fields)
            if field.dtype.kind in "iu" and set(field.shape) <= {1}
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
                for row in range(rows.count if rows.cells[groups.field].data else 0):
                    slot = groups.ledger.slot_of(ids[row])
                    if slot >= 0:
                        groups.regroup(slot)
        except MemoryError:
            self.kept = []
        return 0

    cdef void follow_removals(self, const int64_t* slots, Py_ssize_t count) noexcept:
        """Take note of those among these rows that have gone."""
        cdef GroupIndex groups
        cdef Py_ssize_t index, size
        cdef int64_t gone[BLOCK]
        for groups in self.kept:
            size = 0
            for index in range(count):
                if slots[index] >= 0 and groups.ledger.status[slots[index]] == GONE:
                    gone[size] = slots[index]
                    size += 1
                if size == BLOCK or index == count - 1:
                    groups.follow_removals(gone, size)
                    size = 0

    cdef void follow_priorities(
        self, const int64_t* slots, const double* priorities, Py_ssize_t count
    ) noexcept:
        cdef GroupIndex groups
        for groups in self.kept:
            groups.follow_priorities(slots, priorities, count)
