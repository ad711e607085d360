# The contract of the indexes, which find windows and groups. They read rows only through
# storage.pxd. All that they hold follows from the ledger and the storage, so they save nothing:
# to clear or restore them, drop them. Callers hold the buffer's lock.
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from rbcore._rows.schema cimport Rows
from rbcore._samplers.base cimport Selector
from rbcore._store.groups cimport GroupIndex, WindowStarts
from rbcore._store.ledger cimport Ledger
from rbcore._store.storage cimport BufferStorage


# One draw of runs: windows, or whole groups.
cdef class RunDraw:
    cdef Py_ssize_t count, length  # how many runs, of how many rows or else WHOLE
    cdef Py_ssize_t most_rows  # whole groups with more than this in all are an `OverflowError`
    cdef Selector selector  # of the rows at which they may start

    # Say whether `choose` would succeed, and change nothing.
    cdef bint is_possible(self) except -1
    # Fill the fields below, or return False if there are too few runs. Then call `keep`, which
    # counts the rows as used, or `undo`.
    cdef bint choose(self) except -1
    cdef void keep(self) noexcept
    cdef void undo(self) noexcept
    # After `choose`: return the windows' slots as rows, each behind so many earlier ones or NONE.
    cdef cnp.ndarray with_earlier(self, Py_ssize_t burn_in)

    cdef int64_t* slots  # run after run, with NONE for padding
    cdef Py_ssize_t size, spent  # how many slots there are, and how many have counted a use
    cdef int64_t* ends  # of each whole group, in `slots`
    cdef double* masses  # of each run
    cdef uint64_t random[4]  # the ledger's generator, as the draw leaves it

    # The rest is its own.
    cdef GroupIndex groups
    cdef WindowStarts window_starts
    cdef Ledger ledger
    cdef Py_ssize_t start_length, drawn
    cdef bint replace
    cdef cnp.ndarray slot_array
    cdef int64_t* starts

    cdef bint is_ruled_out(self) noexcept
    cdef int reserve(self, Py_ssize_t size) except -1
    cdef void walk_windows(self, Py_ssize_t count) noexcept
    cdef int walk_group(self) except -1
    cdef void spend(self) noexcept
    cdef void put_back_starts(self) noexcept


cdef class Indexes:
    # Prepare a draw by a field's name or path. The first for a field builds its index.
    cdef RunDraw plan(
        self, Py_ssize_t count, Py_ssize_t length, by, bint pad, bint replace, Py_ssize_t stride
    )
    # Whether that would build nothing. It needs only the GIL.
    cdef bint is_built(self, Py_ssize_t length, by, bint pad, Py_ssize_t stride) except -1

    # Report each change after it has been made: that the newest `count` rows came; that these rows
    # were patched; that some of these slots' rows may have gone or been taken; that this slot was
    # emptied; that these are released; that these have new priorities.
    cdef int follow_insert(self, int64_t count) except -1
    cdef int follow_update(self, const int64_t* ids, Rows rows) except -1
    cdef void follow_removals(self, const int64_t* slots, Py_ssize_t count) noexcept
    cdef void follow_emptying(self, int64_t slot) noexcept
    cdef void follow_releases(self, const int64_t* slots, Py_ssize_t count) noexcept
    cdef void follow_priorities(
        self, const int64_t* slots, const double* priorities, Py_ssize_t count
    ) noexcept

    # Before and after the oldest `count` slots are rearranged.
    cdef void unlink_oldest(self, int64_t count) noexcept
    cdef int link_oldest(self, int64_t count) except -1

    # The rest is its own.
    cdef BufferStorage storage
    cdef dict fields
    cdef list kept  # the one used last comes first

    cdef int drop_strides(self) except -1
    cdef GroupIndex groups_by(self, by)
    cdef Py_ssize_t find_field(self, by) except -2
