# The contract of a storage, which holds the data of the rows that a ledger keeps track of.
# Nothing outside a storage knows how its rows lie. Callers hold the buffer's lock, unless a call
# says that it needs none.
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from rbcore._rows.packing cimport Outputs, Packing, RowFormat
from rbcore._rows.schema cimport Rows, Schema
from rbcore._store.blobs cimport Blobs
from rbcore._store.ledger cimport Ledger
from rbcore._store.moment cimport Moment


cdef class BufferStorage:
    # Set by `__init__`.
    cdef str kind  # the rules of its schemas: a name in `KINDS`
    cdef dict settings  # its own arguments, which a snapshot's must match
    cdef bint rows_stand_alone  # no row needs another, and rows are grouped by their fields
    cdef int64_t most_hidden  # how many older rows one new row may hide
    cdef Ledger ledger  # set by the core, straight after, as is the next
    cdef object space  # where it allocates its rows

    # Set by the core before `open`, which is then given the stored schema. None without blobs.
    cdef Blobs blobs
    cdef int64_t emptied  # how many of the oldest slots hold no blob, for all that is known
    cdef int64_t sweep_slot

    # Set by `open`.
    cdef cnp.ndarray row_array  # a record for each slot, made of these packings in turn:
    cdef tuple parts
    cdef Schema schema
    cdef RowFormat format  # how a chunk packs its rows, for a storage that packs them alike
    cdef Outputs outputs  # what `allocate` gives, unless that is overridden
    cdef Py_ssize_t stored_row_bytes, batch_row_bytes  # a row's size here, and in a batch

    # For each slot, a bit for each integer field (its index modulo 64): the next row of that group
    # was dropped by `slide`. NULL until one is set.
    cdef uint64_t* break_bits
    cdef bint moved_breaks  # `patch` has changed some, so the core must drop the indexes

    cdef str warning  # for the core to log once it has let go of the lock

    # Make room for rows of this schema. It comes once, before any row.
    cdef int open(self, Schema schema) except -1
    # Copy rows in at the head, and `append` them to the ledger. To make room, it may `hide` or
    # `remove` older rows there, unless they are in groups, whose indexes would not hear of it.
    cdef int store(
        self, Rows rows, int64_t owner, Py_ssize_t start, Py_ssize_t stop
    ) except -1 nogil
    # Overwrite, in one slot, the fields that `rows` has.
    cdef void patch(self, int64_t slot, Rows rows, Py_ssize_t row) noexcept nogil
    cdef int clear(self) except -1

    # Only with blobs. `stow` turns checked rows into what `store` and `patch` take. `reclaim` lets
    # go of what only a row that has gone needed, and `empty` of all in the oldest slot that has
    # any, whose row has gone. `sweep` moves about so many bytes out of mostly empty blocks.
    cdef Rows stow(self, Rows rows, int64_t owner, Py_ssize_t start, Py_ssize_t stop)
    cdef void reclaim(self, int64_t slot) noexcept nogil
    cdef int empty(self, int64_t slot) except -1
    cdef int sweep(self, int64_t size) except -1

    # Reading takes three steps, of which only `fetch` needs the lock. `allocate` returns room for
    # `count` rows or, unless `length` is 0, for that many windows. `fetch` fills it, with zeros
    # for a negative slot. `arrange` returns it as a batch's fields.
    cdef Rows allocate(self, Py_ssize_t count, Py_ssize_t length)
    cdef int fetch(self, const int64_t* slots, Rows batch) except -1 nogil
    cdef dict arrange(self, Rows batch)
    # Return these rows as they were added, for `BufferStorage.arrange`, and any streams.
    cdef tuple fetch_as_added(self, cnp.ndarray slots)

    # Return the numbers of the writers that have an open stream; and end one's open streams.
    cdef set owners(self)
    cdef int end_streams(self, int64_t owner) except -1
    # Raise `ValueError` if a drawn row's slot cannot be reused at once. Needs no lock.
    cdef int check_queue(self) except -1

    # For queues. `slots` are the ring's oldest, in order, and `needed` returns a bool for each:
    # whether it is held, or a held row's batch needs it. `slide` moves those to the newest of the
    # slots, before the ledger does. It cannot fail, and takes what `prepare_slide` returned.
    cdef cnp.ndarray needed(self, cnp.ndarray slots)
    cdef object prepare_slide(self, cnp.ndarray slots, cnp.ndarray kept)
    cdef int slide(self, cnp.ndarray slots, cnp.ndarray kept, plan) except -1

    # Its part of a snapshot. `freeze` gives a moment its arrays, and copies nothing. Until `thaw`,
    # it must then `touch` an entry before writing it. `counts` and `save` read only the moment,
    # and take no lock. `counts` returns its entries for the header, among them "stored": how many
    # of the newest slots are saved. `measure` checks an untrusted header's entries, and returns how
    # many bytes they announce; it needs no lock, and `format` is None for no schema. Only `counts`,
    # `measure` and `thaw` may come before `open`.
    cdef int freeze(self, Moment moment) except -1
    cdef void thaw(self) noexcept
    cdef dict counts(self, Moment moment)
    cdef object measure(self, header, RowFormat format)
    cdef int save(self, Moment moment, dict counts, stream) except -1
    # `load` fills an empty storage, after the ledger has loaded. It must check whatever compiled
    # code will trust. If it raises, `clear` follows.
    cdef int load(self, header, sections) except -1
    # For the storages themselves: their `row_array` in a snapshot, with its blobs.
    cdef dict count_records(self, Moment moment, int64_t stored)
    cdef int save_records(self, Moment moment, int64_t stored, stream) except -1
    cdef int load_records(self, header, sections) except -1

    # For groups: a row's writer, and its value of an integer field, as equal bits for equal values.
    # Steps are grouped by episode, under the field -1, and `number_groups` must come first.
    cdef int number_groups(self) except -1
    cdef int64_t owner_of(self, int64_t slot) noexcept nogil
    cdef int64_t key_of(self, int64_t slot, Py_ssize_t field) noexcept nogil


cdef inline uint64_t break_bit(Py_ssize_t field) noexcept nogil:
    return <uint64_t>1 << (field & 63)
